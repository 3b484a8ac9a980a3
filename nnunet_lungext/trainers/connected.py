"""The multitask connected U-Net, which learns from PET but predicts from CT alone."""

import random
from collections.abc import Iterator

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch.nn import functional

from nnunet_lungext.losses.pseudo_pet import covered_mse, rotated_prediction
from nnunet_lungext.networks.connected.layouts import Layers, paper_layers, planned_layers
from nnunet_lungext.networks.connected.network import ConnectedUNet
from nnunet_lungext.planning.preprocessed_scan import same_in_plane_spacing
from nnunet_lungext.settings import CommonSettings, Settings
from nnunet_lungext.settings.connected import ConnectedSettings
from nnunet_lungext.trainers.base import LungextTrainer
from nnunet_lungext.training.batches import Patches, Stream
from nnunet_lungext.training.optimisation import LossGroup
from nnunet_lungext.training.pet import PetPreprocessor, open_pet_scans
from nnunet_lungext.training.planned_network import planned_unet
from nnunet_lungext.training.sampling.source import PatchSource
from nnunet_lungext.training.schedules import ramp

_RAMP_SHARE = 0.08


class nnUNetTrainerConnectedUNet(LungextTrainer):
    """Minimises L_PET + L_sup + w * L_con. See docs/connected-unet.md."""

    settings_groups = (CommonSettings, ConnectedSettings)

    @classmethod
    def build_student(
        cls, configuration: ConfigurationManager, settings: Settings, inputs: int, outputs: int, deep_supervision: bool
    ) -> ConnectedUNet:
        def layers(heads: int, *, linked: bool) -> Layers:
            if settings.connected_layout == "planned":
                return planned_layers(planned_unet(configuration, inputs, heads, deep_supervision=True), linked=linked)
            plan = configuration.network_arch_init_kwargs
            sizes = {"widths": plan["features_per_stage"], "kernels": plan["kernel_sizes"], "strides": plan["strides"]}
            return paper_layers(inputs, heads, **sizes, linked=linked)

        return ConnectedUNet(
            layers(1, linked=False),
            layers(outputs, linked=True),
            deep_supervision=deep_supervision,
            checkpointing=settings.connected_checkpointing,
        )

    def supervises_one_scale(self) -> bool:
        return self.settings.connected_layout == "paper"

    def set_up_method(self) -> None:
        self.pet_loss = self.compile(covered_mse)
        if self.settings.connected_pet and self.settings.connected_teacher:
            self.add_teacher(self.student.pet_unet, self.settings.connected_ema)

    def extra_streams(self, patches: PatchSource) -> dict[str, Stream]:
        # Without PET too, so that the ablation refuses the same folds.
        inventory, plan = self.inventory(), self.configuration_manager
        if not self.settings.connected_pet:
            return {}
        scale = self.settings.connected_pet_scale
        build = PetPreprocessor(self.plans_manager, plan, self.dataset_json, inventory.pet, scale)
        scans = self.resources.enter_context(open_pet_scans(build, inventory, self.training_cases, self.held_out_cases))
        self.record_seen_cases(scans.identifiers)
        left_out = len(inventory.pet) - len(scans.identifiers)
        self.print_to_log_file(f"Training on the PET of {len(scans.identifiers)} scans; {left_out} held out.")
        return {"pet": patches.extra_channels(scans, self.unlabelled_batch_size)}

    @property
    def consistency_weight(self) -> float:
        return self.settings.connected_weight * ramp(self.share_done / _RAMP_SHARE)

    @property
    def quarter_turns(self) -> tuple[int, ...]:
        """The rotations that leave a patch's shape as it is, in voxels and in millimetres."""
        height, width = self.configuration_manager.patch_size[-2:]
        return (0, 1, 2, 3) if height == width and same_in_plane_spacing(self.configuration_manager) else (0, 2)

    def losses(self, batch: dict[str, Patches]) -> Iterator[LossGroup]:
        if pet := batch.get("pet"):
            yield LossGroup({"PET": self.pet_loss(self.network(pet["data"], "pet"), pet["extra"], pet["valid"])})

        images, targets = batch["labelled"]["data"], batch["labelled"]["target"]
        if self.teacher is None:
            yield LossGroup({"supervised": self.loss(self.network(images), targets)})
            return
        # The teacher goes first, so that its activations are gone before the student's are kept.
        teachers = rotated_prediction(self.teacher, images, random.choices(self.quarter_turns, k=len(images)))
        pseudo_pet, *logits = self.network(images, "both")
        consistency = functional.mse_loss(pseudo_pet, teachers)
        self.curves.record("consistency", consistency)
        self.curves.record("consistency weight", self.consistency_weight)
        yield LossGroup(
            {"supervised": self.loss(logits, targets), "weighted consistency": self.consistency_weight * consistency}
        )
