import pytest
import torch
from support.planned import stock_predictor
from support.runs import checkpoint

from nnunet_lungext.cli.main import main
from nnunet_lungext.errors import LungextError
from nnunet_lungext.export import export_model
from nnunet_lungext.trainers import nnUNetTrainerConnectedUNet as Connected
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.trainers import nnUNetTrainerLMSA as LMSA
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.trainers import nnUNetTrainerRCTE as RCTE

pytestmark = pytest.mark.usefixtures("without_plots")


def trained(planned, trainer_class, configuration="tiny2d", **options):
    trainer = planned.trainer(trainer_class, configuration, epochs=1, precision="fp32", **options)
    trainer.run_training()
    return trainer


@pytest.mark.parametrize(
    ("trainer_class", "configuration", "options"),
    [(Supervised, "tiny", {"residual": True, "labels": "regions"}), (RCTE, "tiny2d", {})],
)
def test_an_export_predicts_the_same_with_nnunets_own_classes(planned, capsys, trainer_class, configuration, options):
    trainer, _ = (trained(planned, trainer_class, configuration, fold=fold, **options) for fold in (0, 1))
    output = planned.root / "shared" / "model"
    assert main(["export", trainer.output_folder_base, "-o", str(output)]) == 0
    assert f"-m {output} -f 0 1 " in capsys.readouterr().out

    ours = stock_predictor(trainer, [0, 1])
    trainer.output_folder_base = str(output)
    exported = stock_predictor(trainer, [0, 1])
    assert [each for each in exported.network.modules() if "lungext" in type(each).__module__] == []
    scan = torch.randn(1, 16, 24, 32)
    logits = [each.predict_logits_from_preprocessed_data(scan).float() for each in (exported, ours)]
    middle = (slice(None), slice(6, 10), slice(8, 16), slice(12, 20))
    torch.testing.assert_close(logits[0][middle], logits[1][middle], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("trainer_class", [Connected, FSFMT, LMSA])
def test_another_network_is_refused_and_leaves_nothing(planned, trainer_class):
    with pytest.raises(LungextError, match="is not nnU-Net's own"):
        export_model(trained(planned, trainer_class).output_folder_base, planned.root / "shared" / "model")
    assert list((planned.root / "shared").iterdir()) == []


def test_mistakes_get_a_message(planned):
    trainer, output = trained(planned, Supervised), planned.root / "model"
    model = trainer.output_folder_base
    with pytest.raises(LungextError, match=r"fold_0 has no plans.json"):
        export_model(trainer.output_folder, output)
    with pytest.raises(LungextError, match=r"fold_1 has no checkpoint_final"):
        export_model(model, output, folds=[0, 1])
    with pytest.raises(LungextError, match="exists already"):
        export_model(model, model)
    checkpoint(trainer, "final").write_bytes(b"")
    with pytest.raises(LungextError, match="is corrupt"):
        export_model(model, output)
    assert export_model(model, output, checkpoint="checkpoint_best.pth") == ["0"]
