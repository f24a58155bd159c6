"""A tensor that went unused is named, and no verdict rests on leaving out one that the call may have used."""

import pytest
import safetensors.torch
import torch
from commandline import gemmrepro as run

import gemmrepro
from gemmrepro.errors import InputError

M, N, K = 12, 40, 128


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).bfloat16()


X, WEIGHT = randn(M, K), randn(N, K)
PRODUCT = X.double() @ WEIGHT.double().T
LAYER = {"x": X, "weight": WEIGHT, "out": PRODUCT.bfloat16()}
# For each kind of call, its further tensors and its whole result.
CALLS = {
    "lora_A": (
        {"lora_A": randn(4, K), "lora_B": randn(N, 4)},
        PRODUCT + 0.01 * X.double() @ randn(4, K).double().T @ randn(N, 4).double().T,
    ),
    "residual": ({"residual": randn(M, N)}, PRODUCT + randn(M, N)),
    "shared_out": ({"shared_out": randn(M, N)}, PRODUCT + randn(M, N)),
    "topk_weights": ({"topk_weights": randn(M, 1)}, PRODUCT * randn(M, 1)),
    "keep": ({"keep": torch.arange(N) > 0}, PRODUCT * (torch.arange(N) > 0)),
    "temperature": ({"temperature": torch.tensor(0.5)}, PRODUCT / 0.5),
}


@pytest.fixture
def check(tmp_path):
    def checked(tensors, options=""):
        torch.save(tensors, tmp_path / "call.pt")
        return run("check", tmp_path / "call.pt", *options.split())

    return checked


@pytest.mark.parametrize(("save", "name"), [(torch.save, "x.pt"), (safetensors.torch.save_file, "x.safetensors")])
def test_unused_tensors_of_rare_formats_do_not_spoil_a_file(save, name, tmp_path):
    ones = torch.ones(8, 8)
    formats = (torch.complex64, torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    unused = {f"other_{i}": ones.to(dtype) for i, dtype in enumerate(formats)}
    save({"a": ones, "b": ones * 2, "out": ones * 16} | unused, tmp_path / name)
    assert run("check", tmp_path / name).status == 3
    assert run("check", tmp_path / name, "--ignore", "other_*").status == 0


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("options", ["", "--allow none", "--as-given", "--strict"])
def test_neither_a_pass_nor_a_defect_rests_on_leaving_a_tensor_out(check, name, options):
    further, whole = CALLS[name]
    for out in whole, PRODUCT:
        done = check(LAYER | further | {"out": out.bfloat16()}, options)
        assert done.status == 3 and f"`{name}`" in done.text and f"--ignore {','.join(further)}" in done.text
        assert "--allow" not in done.text


def test_the_user_says_that_a_tensor_is_a_part_of_the_call_or_none(check):
    further, whole = CALLS["residual"]
    assert check(LAYER | further | {"out": whole.bfloat16()}, "--c residual").status == 0
    assert check(LAYER | further | {"out": whole.bfloat16()}, "--ignore residual --as-given").status == 1
    assert check(LAYER | further, "--ignore residual").status == check(LAYER | further, "--ignore *").status == 0
    assert check(LAYER | {"bias": randn(N)}, "--ignore bias").status == 0


def test_no_case_is_written_that_lacks_such_a_tensor(check, tmp_path):
    tensors, folder = LAYER | CALLS["residual"][0], tmp_path / "ticket"
    assert "would lack `residual`" in check(tensors, f"--save-case {folder}").err
    with pytest.raises(AssertionError, match="No case was written: a case would lack `residual`"):
        gemmrepro.assert_correct(**tensors, save_case=folder)
    assert not folder.exists()


def test_in_python():
    found = gemmrepro.check(**LAYER, **CALLS["lora_A"][0], allow=[])
    assert (found.verdict, found.permitted) == ("inconclusive", False) and "ignore=['lora_A', 'lora_B']" in found.cause
    gemmrepro.assert_correct(X, WEIGHT.T, lambda a, b, workspace: a @ b, workspace=randn(9), ignore="workspace")
    with pytest.raises(TypeError, match="'alow'"):
        gemmrepro.check(**LAYER, alow=[])
    with pytest.raises(TypeError, match="'residual'"):
        gemmrepro.replay(X, WEIGHT.T, "hopper out=bf16", residual=randn(M, N))


def test_a_second_scale_for_one_matrix_is_not_dropped_in_silence():
    found = gemmrepro.check(**LAYER, scale_b=1.0, weight_scale=randn(N))
    assert found.verdict == "inconclusive" and "`weight_scale` went unused" in found.cause


def test_the_scale_for_quantising_a_is_named_and_excuses_only_a_failure():
    held = {"x": X, "weight": (WEIGHT * 20).to(torch.int8), "weight_scale": 0.05, "input_scale": 0.25}
    right, coarse = (x.double() @ held["weight"].double().T * 0.05 for x in (X, (X * 4).round() / 4))
    assert "`input_scale` went unused" in gemmrepro.assert_correct(**held, out=right.bfloat16(), allow=[]).cause
    assert gemmrepro.check(**held, out=coarse.bfloat16(), allow=[]).verdict == "inconclusive"


def checkpoint(**further):
    layers = {f"layers.{i}.up.weight": randn(N, K, seed=i) for i in range(12)}
    return {"x": X, "out": LAYER["out"], **layers, "layers.1.up.bias": randn(N), "norm.weight": randn(K), **further}


def test_the_other_layers_of_a_checkpoint_are_named_and_change_nothing(check):
    tensors = checkpoint(**{"layers.10.up.lora_A.weight": randn(4, K)})
    done = check(tensors, "--weight layers.0.up.weight")
    assert done.status == 0 and "and 10 more went unused" in done.text
    assert check(tensors, "--weight layers.2.up.weight").status == 1


@pytest.mark.parametrize(
    "name", ["layers.0.up.bias", "layers.0.up.lora_A.default.weight", "base_model.layers.0.up.lora_A.weight", "skip"]
)
def test_what_belongs_to_the_layer_is_no_other_layer(check, name):
    done = check(checkpoint(**{name: randn(N)}), "--weight layers.0.up.weight")
    assert done.status == 3 and f"`{name}` went unused, and may be" in done.text


def test_a_tensor_that_could_be_added_is_no_other_layer_whatever_its_prefix(check):
    done = check(checkpoint(**{"block.hidden": randn(M, N)}), "--weight layers.0.up.weight")
    assert done.status == 3 and "`block.hidden` went unused, and may be" in done.text


def test_a_plain_number_named_like_a_factor_may_be_a_part_of_the_call(check):
    assert check(LAYER | {"multiplier": 2}).status == 3


def test_the_adapter_of_a_peft_layer_lies_beside_its_base_layer(check):
    tensors = {"x": X, "out": LAYER["out"], "q.base_layer.weight": WEIGHT, "q.lora_A.default.weight": randn(4, K)}
    assert check(tensors, "--weight q.base_layer.weight").status == 3


def test_a_second_output_and_plain_counts_change_nothing(check):
    lossy = (X[:, 1:].double() @ WEIGHT[:, 1:].double().T).bfloat16()
    tensors = LAYER | {"triton": lossy, "expected": lossy * 0, "seed": 3}
    done = check(tensors)
    assert done.status == 0 and "`triton`, `expected` and `seed` went unused" in done.text
    assert check(tensors, "--out triton").status == check(tensors, "--out out --out expected").status == 1


def test_attention_is_refused_with_what_can_be_done(check):
    q, k, v = randn(2, 8, 16), randn(2, 32, 16), randn(2, 32, 16, seed=1)
    tensors = {"q": q, "k": k, "v": v, "out": torch.nn.functional.scaled_dot_product_attention(q, k, v)}
    for options in "", "--a q --weight k":
        done = check(tensors, options)
        assert done.status == 2 and "attention" in done.err and "silu" not in done.err
    with pytest.raises(InputError, match="attention"):
        gemmrepro.check(**tensors)
    scores = (q.double() @ k.double().mT / 4).bfloat16()
    assert check(tensors | {"out": scores}, "--a q --weight k --alpha 0.25 --ignore v").status == 0


def test_routed_experts_are_refused_with_what_can_be_done(check):
    experts, routes, factors = randn(3, N, K), torch.arange(M) % 3, randn(M, 1)
    out = (torch.einsum("mk,mnk->mn", X.double(), experts[routes].double()) * factors).bfloat16()
    done = check({"x": X, "weight": experts, "topk_ids": routes[:, None], "topk_weights": factors, "out": out})
    assert done.status == 2 and "`topk_ids`" in done.err and "--group-sizes" in done.err
    order = routes.argsort()
    by_expert = {"x": X[order], "weight": experts, "scale_out": factors[order], "out": out[order]}
    assert check(by_expert, "--group-sizes 4,4,4").status == 0
