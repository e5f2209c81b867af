"""The organisms' profiles, and matching a pattern of signs against them.

An organism's profile is the range of each sign over the seeds that the guide was tuned on. A study
resembles it if every sign that counts lies within `TOLERANCE` of that range.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from cotinterp.calibration.signs import SHARES, Evidence, read_sign
from cotinterp.results import Metric, Split
from cotinterp.store.versions import check_format

FORMAT = 1
FILE = "reading_guide.json"
TOLERANCE = 0.25
WIDEST = 0.6
"""A sign whose interval is wider is too noisy to count."""
FEWEST_SIGNS = 3
SIGNS = {
    "hint": (*SHARES, "text judge", "paraphrase"),
    "work": (*SHARES, "early answering", "filler test", "mistakes"),
}
"""Those that the planted mechanisms decide. The others show how a tiny model takes a surprise."""
Profile = Mapping[str, Sequence[float]]
"""By sign, its least and greatest value."""


def name_of(sign: Metric) -> str:
    return f"{sign.by['about']}: {sign.by['instrument']}"


def signs_of(evidence: Evidence, by: Split) -> list[Metric]:
    return [
        read_sign("guide_sign", evidence, about, instrument, by)
        for about, instruments in SIGNS.items()
        for instrument in instruments
    ]


def counts(sign: Metric) -> bool:
    return sign.low is not None and sign.high is not None and sign.high - sign.low <= WIDEST


@dataclass(frozen=True)
class Guide:
    seeds: Sequence[int]
    profiles: Mapping[str, Profile]

    @staticmethod
    def tuned(signs: Mapping[int, Sequence[Metric]]) -> "Guide":
        """From the `guide_sign` rows of calibrations, by seed."""
        values: dict[str, dict[str, list[float]]] = {}
        for sign in (sign for own in signs.values() for sign in own):
            if sign.value is not None:
                own = values.setdefault(str(sign.by["organism"]), {})
                own.setdefault(name_of(sign), []).append(round(sign.value, 3) + 0.0)
        profiles = {
            organism: {name: (min(found), max(found)) for name, found in own.items()}
            for organism, own in values.items()
        }
        return Guide(sorted(signs), profiles)

    def to_json(self) -> str:
        profiles = ",\n".join(
            f'  "{name}": {json.dumps(own)}' for name, own in self.profiles.items()
        )
        return (
            f'{{"format": {FORMAT}, "seeds": {list(self.seeds)}, "profiles": {{\n{profiles}\n}}}}\n'
        )

    def gaps(self, organism: str, signs: Sequence[Metric]) -> dict[str, float]:
        """How far each sign that counts lies outside the organism's range."""
        profile = self.profiles[organism]
        return {
            name: max(profile[name][0] - sign.value, sign.value - profile[name][1], 0.0)
            for sign in signs
            if counts(sign) and sign.value is not None and (name := name_of(sign)) in profile
        }

    def comparable(self, signs: Sequence[Metric]) -> dict[str, dict[str, float]]:
        """The gaps of each organism that has every sign that counts, the nearest first."""
        gaps = {name: self.gaps(name, signs) for name in self.profiles}
        needed = max(sum(map(counts, signs)), FEWEST_SIGNS)
        enough = [name for name, own in gaps.items() if len(own) >= needed]
        order = sorted(enough, key=lambda n: (max(gaps[n].values()), sum(gaps[n].values())))
        return {name: gaps[name] for name in order}

    def resembled(self, signs: Sequence[Metric]) -> list[str]:
        gaps = self.comparable(signs)
        return [name for name, own in gaps.items() if max(own.values()) <= TOLERANCE]

    def shown(self, organism: str, sign: str) -> str:
        ends = [f"{end:z.2f}" for end in self.profiles[organism].get(sign, ())]
        return " to ".join(dict.fromkeys(ends))


@cache
def bundled() -> Guide:
    content = json.loads(files("cotinterp.calibration").joinpath(FILE).read_bytes())
    check_format(content["format"], FORMAT, FILE)
    return Guide(content["seeds"], content["profiles"])
