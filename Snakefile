from gemmrepro.cli.workflow import SNAKEFILE


# workflow/Snakefile of the installed gemmrepro, so that the rules and the code that they call are upgraded together.
include: SNAKEFILE


# Snakemake takes no default target from an included file.
rule all:
    input:
        rules.report.output,
