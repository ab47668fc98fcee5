"""Puts a rank's failure or departure into words."""

from typing import Any

from ..._base.lifecycle import cause_of
from ..._memory.processes import Process


def name(rank: int, process: Process) -> str:
    return f"rank {rank} (pid {process.pid} on {process.host})"


def loss(doing: str, who: str, reason: str, orderly: bool) -> str:
    text = f"{doing} needs {who}, which {reason}"
    if reason.endswith("."):  # it quotes an error of ours, with its remedy
        return text
    if orderly:
        return f"{text}. Every rank must do its part before it leaves."
    return f"{text}. Look for the cause in that rank's output, or its host's kernel log."


def found_by(doing: str, peer: int, disagreement: str) -> str:
    return f"{doing} cannot finish, because rank {peer} found that {disagreement}"


def failed_earlier(noun: str, error: BaseException) -> str:
    return f"the {noun} failed earlier and can only be freed; the failure was {cause_of(error)}"


def inherited(noun: str) -> str:
    return f"this {noun} belongs to the parent process: a forked child cannot use it"


def giving_up(error: BaseException) -> str:
    """A loss is passed on from rank to rank, and its origin must still fit at the last."""
    text = cause_of(error)
    return f"gave up with {text[max(text.rfind('PeerLostError: '), 0) :]}"


def among_collectives(team: Any, peer: int) -> str:
    """A rank that sends no message or signal is often stuck in a collective. That may be a
    nonblocking one in which this rank must first hear from a third."""
    if not (connection := team.connection and team.connection()):
        return ""
    text = ""
    if where := connection.calls.whereabouts(peer):
        text += f". Among collectives, rank {peer}{where.removeprefix(', which')}"
    if pending := connection.calls.explain_pending():
        text += f". Meanwhile {pending}"
    return text
