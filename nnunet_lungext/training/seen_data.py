"""Records which cases and patients a model was trained on, without their names."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from nnunet_lungext.datasets.patients import normalise_name


@dataclass
class SeenData:
    """Salted hashes of names. They can confirm a name that the reader already knows, but cannot be listed."""

    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    digests: set[str] = field(default_factory=set)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Reads our part of a checkpoint. Format 1 lists the labelled cases by name, and no patients."""
        if "seen_data" in state:
            return cls(state["seen_data"]["salt"], set(state["seen_data"]["digests"]))
        seen_data = cls()
        seen_data.add_cases(state.get("training_cases", []), {})
        return seen_data

    def to_state(self) -> dict[str, Any]:
        """Returns the entry for our part of a checkpoint."""
        return {"seen_data": {"salt": self.salt, "digests": sorted(self.digests)}}

    def add_cases(self, cases: Iterable[str], patients: Mapping[str, str]) -> None:
        """Adds cases and their patients. A case that `patients` lacks is its own patient."""
        for case in cases:
            self.digests |= {self._hash("case", case), self._hash_patient(patients.get(case, case))}

    def find_cases(self, cases: Iterable[str]) -> list[str]:
        """Returns those of `cases` that were added, sorted."""
        return sorted(case for case in cases if self._hash("case", case) in self.digests)

    def find_cases_of_patients(self, cases: Iterable[str], patients: Mapping[str, str]) -> list[str]:
        """Returns those of `cases` that were added or whose patient was, by name or through another case, sorted."""
        seen_patients = self.digests | {self._hash_patient(patients[case]) for case in self.find_cases(patients)}
        return sorted(case for case in cases if self._hash_patient(patients.get(case, case)) in seen_patients)

    def _hash_patient(self, patient: str) -> str:
        return self._hash("patient", normalise_name(patient))

    def _hash(self, kind: str, name: str) -> str:
        return hashlib.sha256(f"{self.salt}/{kind}/{name}".encode(errors="surrogatepass")).hexdigest()[:24]
