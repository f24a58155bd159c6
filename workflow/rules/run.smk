rule jobs:
    input:
        CASE_STATE,
    output:
        "results/jobs/{case}.json",
    params:
        case=case_file,
    log:
        "results/logs/jobs/{case}.log",
    message:
        "Listing the jobs of {wildcards.case}"
    localrule: True
    shell:
        "{GEMMREPRO} make-jobs {params.case:q} {output:q} 2>&1 | tee {log:q}"


rule compile:
    input:
        lambda wildcards: toolkit_inputs(wildcards.toolkit),
        jobs=rules.jobs.output,
    output:
        "results/compiled/{machine}/{toolkit}/{case}.txt",
    log:
        "results/logs/compile/{machine}/{toolkit}/{case}.log",
    message:
        "Compiling {wildcards.case} under {wildcards.toolkit}"
    shell:
        "{GEMMREPRO} compile-jobs {input.jobs:q} {wildcards.machine:q} {wildcards.toolkit:q} {output:q}"
        " 2>&1 | tee {log:q}"


# It writes results/runs/MACHINE/TOOLKIT/CASE/run.jsonl.xz. gemmrepro.pipeline.results.requests says why that is no output.
rule run:
    input:
        request="results/state/runs/{machine}/{toolkit}/{case}/request",
        jobs=rules.jobs.output,
        compiled=rules.compile.output,
    output:
        "results/state/runs/{machine}/{toolkit}/{case}/receipt",
    log:
        "results/logs/run/{machine}/{toolkit}/{case}.log",
    wildcard_constraints:
        machine=targets.machine_pattern,
        toolkit="|".join(map(re.escape, [*project.config.toolkits, "host"])),
    resources:
        local_gpu=1,
        **machine_resources(),
    message:
        "Running {wildcards.case} under {wildcards.toolkit} on {wildcards.machine}, unless its run still stands"
    shell:
        "{GEMMREPRO} run-jobs {input.jobs:q} {wildcards.machine:q} {wildcards.toolkit:q} {output:q}"
        " 2>&1 | tee {log:q}"


rule models:
    input:
        "results/state/runs/modelled/none/{case}/request",
    output:
        "results/state/runs/modelled/none/{case}/receipt",
    params:
        case=case_file,
    log:
        "results/logs/models/{case}.log",
    message:
        "Modelling the ticket's GPU for {wildcards.case}"
    shell:
        "{GEMMREPRO} run-models {params.case:q} {output:q} 2>&1 | tee {log:q}"
