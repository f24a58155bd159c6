"""One call that is no matrix product, held to its reference."""

import torch

from gemmrepro.core.formats import FORMATS, canonical
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Judgement
from gemmrepro.models.deep_graphs import judge_if_deep
from gemmrepro.models.first_look import passed_at_first_look
from gemmrepro.models.product.judging import Captured
from gemmrepro.models.seen import SeenOperator, outside_the_model
from gemmrepro.references.playing import Unfollowed
from gemmrepro.references.verdict import judge

_NO_EXACT_VALUE = "it has no exact value, because of {}"


def judge_operator(call: SeenOperator) -> Captured:
    """Raises an InputError that says why, if the call has no exact value."""
    judgement = passed_at_first_look(call) or _judged_fully(call)
    out = next(iter(call.outputs.values()))
    dtype = canonical(str(out.dtype), FORMATS)
    settings = {"device": out.device.type}
    return Captured(call.place.module, call.name, tuple(out.shape), dtype, settings, judgement, call.place.backward)


def _judged_fully(call: SeenOperator) -> Judgement:
    try:
        with outside_the_model():
            judgement = None if call.func else judge_if_deep(call)
            judgement = judgement or judge(call.outputs, call.expected, call.args, call.kwargs, allow=call.allowed)
    except Unfollowed as error:
        raise InputError(_NO_EXACT_VALUE.format(error.operator)) from None
    except torch.OutOfMemoryError:
        raise InputError("its exact value does not fit in memory") from None
    except (RuntimeError, TypeError, IndexError, AssertionError) as error:  # the model must go on all the same
        raise InputError(f"its reference raised {type(error).__name__}: {error!s:.100}") from None
    if unfollowed := [each for each in judgement.reasons if each.code == "unfollowed"]:
        raise InputError(_NO_EXACT_VALUE.format(unfollowed[0].fields["operator"]))
    return judgement
