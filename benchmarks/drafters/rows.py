"""The rows of the table. Each is the ratio of one side to the fastest of some others, on one model."""

from typing import NamedTuple

REAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
OURO = "Ouro-1.4B"
NANBEIGE = "Nanbeige4.2-3B"

NO_DRAFTER = "no drafter"
DRAFTER = "drafter"
DRAFTER_IN_MATHS = "drafter, at the rates for maths"
USELESS_DRAFTER = "useless drafter"
BATCH_NO_DRAFTER = "eight at once, no drafter"
BATCH_DRAFTER = "eight at once, drafter"
RELEASE = "the earlier release"
LLAMA = "llama.cpp"
LLAMA_DRAFTING = {f"llama.cpp, drafting {drafts}": drafts for drafts in (1, 3, 7)}  # its fast batches are 2, 4 and 8
IK_LLAMA = "ik_llama.cpp"

ALL_OF_LLAMA = (LLAMA, *LLAMA_DRAFTING)
ALL_PEERS = (*ALL_OF_LLAMA, IK_LLAMA)


class Row(NamedTuple):
    model: str
    quantize: str
    ours: str
    against: tuple[str, ...]
    floor: float | None = None
    goal: float | None = None
    gain: float | None = None  # over the earlier release, which the floor needs too

    @property
    def setting(self) -> str:
        """Rows of one setting share their turns."""
        return f"{self.model.rpartition('/')[2]}, {self.quantize}"

    @property
    def sides(self) -> list[str]:
        beside = {DRAFTER: [DRAFTER_IN_MATHS, RELEASE], NO_DRAFTER: [RELEASE]}.get(self.ours, [])
        return [self.ours, *self.against, *beside]


ROWS = {
    "real": Row(REAL, "int8", DRAFTER, ALL_OF_LLAMA, 2.3, 3, gain=1.5),
    "real-ik": Row(REAL, "int8", DRAFTER, (IK_LLAMA,)),
    "eight": Row(REAL, "int8", BATCH_DRAFTER, (BATCH_NO_DRAFTER,), 0.95, 1),
    "nanbeige-int8": Row(NANBEIGE, "int8", DRAFTER, ALL_PEERS, 1.6, 2.2, gain=1.3),
    "nanbeige-int4": Row(NANBEIGE, "int4", DRAFTER, ALL_PEERS, 1.6, 2.2, gain=1.3),
    "useless-block": Row(NANBEIGE, "int4", USELESS_DRAFTER, (NO_DRAFTER,), 0.95, 1),
    "ouro-plain": Row(OURO, "int8", DRAFTER, (LLAMA,), 5, 6.5, gain=1.25),
    "ouro-int8": Row(OURO, "int8", DRAFTER, ALL_PEERS, 3, 4, gain=1.25),
    "ouro-no-drafter": Row(OURO, "int8", NO_DRAFTER, (LLAMA,), 3.8, 4.5),
    "useless-small": Row(OURO, "int8", USELESS_DRAFTER, (NO_DRAFTER,), 0.95, 1),
    "ouro-int4": Row(OURO, "int4", DRAFTER, ALL_PEERS, 3, 4, gain=1.25),
}
