import json
import math

import pytest
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from support.planned import LOGIT_TOLERANCE, next_batch, stock_predictor

from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.planning.plan_keys import PlanKeys, plan_changes
from nnunet_lungext.planning.small_preset import small_keys
from nnunet_lungext.trainers import nnUNetTrainerLMSA


def parameter_count(trainer_class, configuration):
    with torch.device("meta"):
        network = trainer_class.build_network_architecture(None, ConfigurationManager(configuration), 1, 2)
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [([41, 512, 512], [8, 0.74, 0.74]), ([252, 512, 512], [1.24, 0.79, 0.79]), ([46, 46, 46], [2, 2, 2])],
    ids=["thick slices", "thin slices", "crops"],
)
def test_it_has_at_most_half_the_parameters_of_the_planned_unet(planned, monkeypatch, shape, spacing):
    # nnU-Net's planner takes this as its number of threads.
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    planner = ExperimentPlanner(900)
    for axes in (2, 3):
        with torch.device("meta"):
            full = planner.get_plans_for_configuration(spacing[-axes:], shape[-axes:], "", 50 * math.prod(shape), {})
        small = full | plan_changes(PlanKeys(**small_keys(full, {})), full)
        for configuration in (full, small):
            stock = parameter_count(nnUNetTrainer, configuration)
            assert parameter_count(nnUNetTrainerLMSA, configuration) <= stock / 2


@pytest.mark.parametrize(
    ("configuration", "attention", "activation", "own_parameters"),
    [
        ("tiny", "lca", "meta_acon", {"mixer.conv", "strips", "switch", "p1"}),
        ("tiny", "coordinate", "acon_c", {"mixer.gates", "strips", "beta", "p1"}),
        ("tiny2d", "coordinate", "swish", {"mixer.gates", "strips"}),
        ("tiny2d", "conv", "relu", {"mixer.weight", "strips"}),
        ("tiny2d", "off", "leaky_relu", set()),
    ],
)
def test_each_ablation_has_its_own_parts_and_trains_them_all(
    planned, configuration, attention, activation, own_parameters
):
    trainer = planned.started(nnUNetTrainerLMSA, configuration, lmsa_attention=attention, lmsa_activation=activation)
    (group,) = trainer.losses(next_batch(trainer))
    group.terms["supervised"].backward()

    parameters = dict(trainer.student.named_parameters())
    parts = {"mixer.conv", "mixer.gates", "mixer.weight", "strips", "switch", "beta", "p1"}
    assert {part for part in parts if any(part in name for name in parameters)} == own_parameters
    idle = {name for name, parameter in parameters.items() if parameter.grad is None or not parameter.grad.any()}
    # nnU-Net gives the coarsest head no weight, and a norm cancels the bias before it.
    assert {name for name in idle if not name.endswith(".bias")} == {"decoder.seg_layers.0.weight"}


def test_the_network_follows_the_plans_and_starts_as_specified(planned):
    trainer = planned.started(nnUNetTrainerLMSA, precision="fp32")
    network, batch = trainer.student.eval(), next_batch(trainer)["labelled"]
    assert [stage.entry[0].out_channels for stage in network.encoder] == [6, 12, 12]
    for name, value in network.named_parameters():
        if name.endswith((".p1", ".p2")):
            assert (value == name.endswith(".p1")).all()

    together = network(batch["data"])
    assert [scale.shape[2:] for scale in together] == [scale.shape[2:] for scale in batch["target"]]
    torch.testing.assert_close(network(batch["data"][1:])[0], together[0][1:], atol=1e-3, rtol=1e-3)


def test_a_3d_training_step_compiles_whole(planned):
    trainer = planned.started(nnUNetTrainerLMSA, precision="fp32")
    network, patches = trainer.student, next_batch(trainer)["labelled"]["data"]
    torch._dynamo.reset()
    compiled, eager = (
        torch.autograd.grad(form(patches)[0].square().mean(), list(network.encoder.parameters()))
        for form in (torch.compile(network, fullgraph=True, backend="eager"), network)
    )
    torch.testing.assert_close(compiled, eager, atol=2e-3, rtol=1e-2)


def test_the_paper_preset_trains_and_predicts(planned):
    short = {"epochs": 1, "iterations_per_epoch": 2, "val_iterations_per_epoch": 1, "batch_size": 2}
    configure(900, "paper", preset="paper-lmsa", settings=short | {"patch_size": [64, 64]})
    trainer = planned.trainer(nnUNetTrainerLMSA, "paper")
    trainer.run_training()

    encoder = trainer.student.encoder
    assert [stage.entry[0].out_channels for stage in encoder] == [64, 128, 256, 512, 512]
    assert [stage.entry[0].stride for stage in encoder] == [(1, 1), *[(2, 2)] * 4]
    assert isinstance(encoder[0].exit.norm, torch.nn.BatchNorm2d)
    assert isinstance(trainer.optimizer, torch.optim.RMSprop)
    options = trainer.optimizer.param_groups[0]
    assert (options["lr"], options["momentum"], options["weight_decay"]) == (1e-3, 0.9, 1e-5)
    assert list(trainer.loss.weight_factors) == [1, 0, 0, 0]
    assert math.isfinite(trainer.curves.history()["total loss"][0])
    patch = torch.randn(1, 1, 64, 64, device=trainer.device)
    with torch.no_grad():
        loaded = stock_predictor(trainer).network.to(trainer.device).eval()
        torch.testing.assert_close(loaded(patch), trainer.student.eval()(patch)[0], **LOGIT_TOLERANCE)


def test_what_cannot_be_built_is_refused(planned):
    with pytest.raises(UsageError, match="'lmsa_width' cannot be 75"):
        configure(900, "wide", settings={"lmsa_width": 75})
    with pytest.raises(LungextError, match="leaves no channel of the 8"):
        planned.started(nnUNetTrainerLMSA, lmsa_width=0.05)

    configuration = json.loads((planned.preprocessed / "nnUNetPlans.json").read_text())["configurations"]["tiny"]
    configuration["architecture"]["arch_kwargs"] |= {
        "dropout_op": "torch.nn.Dropout3d",
        "dropout_op_kwargs": {"p": 0.1},
    }
    with pytest.raises(LungextError, match="no dropout"):
        parameter_count(nnUNetTrainerLMSA, configuration)
