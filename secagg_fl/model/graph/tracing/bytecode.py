"""What the user's code is about to do with a proxy, where Python's special methods do not say."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from secagg_fl.model.graph.tracing.refusal import is_ours

_PADDING = {"TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG", "NOP"}


def calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while is_ours(frame) and frame.f_back:
        frame = frame.f_back
    return frame


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _ahead(frame: FrameType) -> list[dis.Instruction]:
    """The instruction that is running, and those after it."""
    instructions = _instructions(frame.f_code)
    running = max(n for n, instruction in enumerate(instructions) if instruction.offset <= frame.f_lasti)
    return [instruction for instruction in instructions[running:] if instruction.opname not in _PADDING]


def unpacked_length(frame: FrameType) -> int | None:
    """3 in `b, t, c = proxy`."""
    running = _ahead(frame)[0]
    return running.arg if running.opname == "UNPACK_SEQUENCE" else None


def is_asserting(frame: FrameType) -> bool:
    """Whether a false answer would lead straight to an AssertionError."""
    ahead = _ahead(frame)
    if ahead[0].opname == "COMPARE_OP":  # from Python 3.13, this also asks for the truth value
        ahead = ahead[1:]
    if not (ahead[0].opname.startswith("POP_JUMP") and ahead[0].opname.endswith("IF_TRUE")):
        return False
    return ahead[1].opname == "LOAD_ASSERTION_ERROR" or (
        ahead[1].opname == "LOAD_COMMON_CONSTANT" and "AssertionError" in ahead[1].argrepr
    )


def spreading_call(frame: FrameType) -> int | None:
    """In `f(*proxy, ...)`, the offset of the call. None if the items could go anywhere else."""
    ahead = _ahead(frame)
    if ahead[0].opname not in ("LIST_EXTEND", "CALL_FUNCTION_EX"):
        return None
    for instruction in ahead:
        if instruction.opname == "CALL_FUNCTION_EX":
            return instruction.offset
        if instruction.opname.startswith(("STORE", "RETURN", "POP", "JUMP", "FOR", "UNPACK")):
            break
    return None


def is_testing_identity(frame: FrameType) -> bool:
    """As in `proxy.dtype is torch.float16`, which Python would answer with False, unasked."""
    for instruction in _ahead(frame)[1:]:
        if not instruction.opname.startswith("LOAD"):
            return instruction.opname == "IS_OP"
    return False


def is_testing_a_type(frame: FrameType) -> bool:
    if str(frame.f_globals.get("__name__")).startswith(("torch.autograd.function", "torch._functorch")):
        return False  # on the way into a custom Function, which has a clearer refusal
    return "isinstance" in frame.f_code.co_names or is_matching(frame)


def is_matching(frame: FrameType) -> bool:
    return _ahead(frame)[0].opname == "MATCH_CLASS"
