from hypothesis import given
from hypothesis import strategies as st

from nnunet_lungext.datasets.folds import patient_folds
from nnunet_lungext.datasets.patients import merge_patients


@given(st.lists(st.integers(1, 4), min_size=2, max_size=12))
def test_every_case_is_validated_once_and_no_patient_is_on_both_sides(scans_per_patient):
    patients = {f"{p}-{scan}": str(p) for p, scans in enumerate(scans_per_patient) for scan in range(scans)}
    folds = patient_folds(patients, {})
    assert len(folds) == min(5, len(scans_per_patient))
    assert sorted(case for fold in folds for case in fold["val"]) == sorted(patients)
    for fold in folds:
        assert fold["val"]
        assert sorted(fold["train"] + fold["val"]) == sorted(patients)
        assert not {patients[case] for case in fold["train"]} & {patients[case] for case in fold["val"]}
    assert patient_folds(dict(reversed(patients.items())), {}) == folds


def test_each_stratum_is_spread_evenly():
    cases = [f"a{n}" for n in range(10)] + [f"b{n}" for n in range(5)]
    folds = patient_folds({case: case for case in cases}, {case: case[0] for case in cases})
    assert ["".join(case[0] for case in fold["val"]) for fold in folds] == ["aab"] * 5


def test_patients_are_merged_through_a_chain_of_identical_scans():
    patients = {"1": "c", "2": "b", "3": "b", "4": "a", "5": "d"}
    digests = {"1": "x", "2": "x", "3": "y", "4": "y", "5": "z"}
    assert merge_patients(patients, {case: [digest] for case, digest in digests.items()}) == {
        "1": "a",
        "2": "a",
        "3": "a",
        "4": "a",
        "5": "d",
    }


def get_fold_indices(folds):
    return {case: index for index, fold in enumerate(folds) for case in fold["val"]}


@given(st.sets(st.integers(0, 40), min_size=1), st.sets(st.integers(0, 40)))
def test_patient_folds_keeps_old_cases_when_cases_are_added(old_patients, new_patients):
    patients = {f"old{patient}": str(patient) for patient in old_patients}
    previous = get_fold_indices(patient_folds(patients, {}))
    patients |= {f"new{patient}": str(patient) for patient in new_patients}
    folds = patient_folds(patients, {}, [previous])
    indices = get_fold_indices(folds)
    assert previous.items() <= indices.items()
    assert len({(patients[case], index) for case, index in indices.items()}) == len(old_patients | new_patients)
    assert len(folds) == min(5, len(old_patients | new_patients))
    assert all(fold["val"] for fold in folds)


def test_patient_folds_keeps_a_chosen_fold_count():
    folds = patient_folds({case: case for case in "abcdef"}, {}, [{"a": 0, "b": 0, "c": 0, "d": 1, "e": 1}])
    assert [fold["val"] for fold in folds] == [["a", "b", "c"], ["d", "e", "f"]]


def test_patient_folds_refills_a_fold_whose_patients_were_removed():
    previous = {"a": 0, "b": 0, "removed": 1, "c": 2, "d": 3, "e": 4}
    folds = patient_folds({case: case for case in "abcde"}, {}, [previous])
    assert [fold["val"] for fold in folds] == [["a"], ["b"], ["c"], ["d"], ["e"]]
