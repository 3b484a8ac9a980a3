"""-pretrained_weights cannot bring validation or test patients into training."""

import hashlib
import sys
from pathlib import Path

import pytest
from nnunetv2.run.run_training import maybe_load_checkpoint
from support.runs import checkpoint

from nnunet_lungext.checkpoint_files import FINAL, KEY, open_checkpoint
from nnunet_lungext.compat import save_checkpoint_file
from nnunet_lungext.errors import LungextError
from nnunet_lungext.export import export_model
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSemi as Semi
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised

pytestmark = pytest.mark.usefixtures("without_plots")


@pytest.fixture
def source(planned):
    """A checkpoint that was trained on a1, a2 and the unlabelled u0, u1 and u2, and validated on a0."""
    trainer = planned.trainer(Semi, "tiny2d", epochs=1)
    trainer.run_training()
    return checkpoint(trainer, "final")


@pytest.fixture
def fine_tune(planned, monkeypatch):
    def train(path, configuration="tiny2d", **options):
        monkeypatch.setattr(sys, "argv", ["nnUNetv2_train", "-pretrained_weights", str(path)])
        trainer = planned.trainer(Supervised, configuration, epochs=1, **options)
        maybe_load_checkpoint(trainer, False, False, str(path))
        trainer.run_training()
        return trainer

    return train


def rewrite_checkpoint(path, change):
    content = open_checkpoint(path)
    change(content)
    save_checkpoint_file(content, rewritten := path.with_stem("rewritten"))
    return rewritten


def test_pretrained_weights_of_another_fold_are_rejected_in_every_format(planned, source, fine_tune):
    export_model(source.parents[1], planned.root / "export")
    format_1 = {"format": 1, "training_cases": ["a1", "a2"]}
    for create_file in (
        lambda: source,
        lambda: planned.root / "export" / "fold_0" / FINAL,
        lambda: rewrite_checkpoint(source, lambda content: content.update({KEY: format_1})),
        lambda: rewrite_checkpoint(source, lambda content: content.pop(KEY)),
    ):
        with pytest.raises(LungextError, match="trained on the patients of a1, which this fold is validated"):
            fine_tune(create_file(), fold=1)


@pytest.mark.parametrize(("rows", "leaked"), [("a0,p\nu1,P", "a0"), ("t0,p\nu2,p", "t0")])
def test_pretrained_weights_that_saw_another_scan_of_a_held_out_patient_are_rejected(
    planned, source, fine_tune, rows, leaked
):
    (planned.raw / "cases.csv").write_text(f"case,patient\n{rows}\n")
    with pytest.raises(LungextError, match=f"trained on the patients of {leaked},"):
        fine_tune(source)


def test_pretrained_weights_are_recorded_with_their_cases_and_a_different_spacing_is_logged(source, fine_tune):
    configure(900, "coarse", base="tiny2d", settings={"spacing": [12, 12]})
    trainer = fine_tune(source, "coarse")
    assert "spacing of [10.0, 10.0] mm, but this configuration has [12.0, 12.0]" in Path(trainer.log_file).read_text()
    assert open_checkpoint(checkpoint(trainer, "final"))[KEY]["pretrained_from"] == {
        "sha256": hashlib.sha256(source.read_bytes()).hexdigest(),
        "trainer": "nnUNetTrainerLungSemi",
        "dataset": "Dataset900_Phantoms",
        "configuration": "tiny2d",
        "fold": 0,
        "spacing": [10, 10],
    }
    assert trainer.seen_data.find_cases(["a0", "a1", "u0", "t0"]) == ["a1", "u0"]


def test_pretrained_on_other_patients_accepts_equal_names_only_from_another_dataset(source, fine_tune):
    with pytest.raises(LungextError, match="trained on the patients of a1"):
        fine_tune(source, fold=1, pretrained_on_other_patients=True)
    other = rewrite_checkpoint(
        source, lambda content: content["init_args"]["plans"].update(dataset_name="Dataset001_X")
    )
    with pytest.raises(LungextError, match="If Dataset001_X only uses the same names"):
        fine_tune(other, fold=1)
    trainer = fine_tune(other, fold=1, pretrained_on_other_patients=True)
    assert trainer.seen_data.find_cases(["a0", "a1"]) == ["a0"]
    assert "WARNING" not in Path(trainer.log_file).read_text()
