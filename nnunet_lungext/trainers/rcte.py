"""RCTE: a reliable and consistent temporal ensemble, for few and noisy labels."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor

from nnunet_lungext.errors import LungextError
from nnunet_lungext.losses.pairing import Pair
from nnunet_lungext.losses.segmentation import mean_squared_error, noise_aware_consistency
from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.rcte.dense_unet import SMALLEST_PATCH, DenseUNet
from nnunet_lungext.networks.rcte.generators import Pyramid
from nnunet_lungext.settings import CommonSettings, Settings
from nnunet_lungext.settings.rcte import RcteSettings
from nnunet_lungext.trainers.base import LungextTrainer
from nnunet_lungext.training.batches import Patches, Stream
from nnunet_lungext.training.learned_augmentation import DEFORMATION, INTENSITY, Changed, LearnedAugmentation
from nnunet_lungext.training.optimisation import LossGroup
from nnunet_lungext.training.reliability import RecentLosses, trust_in_teacher
from nnunet_lungext.training.sampling.loader import LimitedStream
from nnunet_lungext.training.sampling.source import PatchSource
from nnunet_lungext.training.schedules import ramp
from nnunet_lungext.training.soft_supervision import SoftSupervision
from nnunet_lungext.training.strong_views import StrongViews, View
from nnunet_lungext.training.teacher import Teacher
from nnunet_lungext.training.temporal_ensemble import Rotation, TemporalEnsemble
from nnunet_lungext.training.warping import sample_at

_RAMP_SHARE = 0.75


class nnUNetTrainerRCTE(LungextTrainer):
    """Minimises L_sup + lambda * (L_con on labelled + L_con on unlabelled patches) / 2. See docs/rcte.md."""

    settings_groups = (CommonSettings, RcteSettings)
    own_defaults: ClassVar[dict[str, Any]] = {"loss": "noise_aware"}

    @classmethod
    def build_student(
        cls, configuration: ConfigurationManager, settings: Settings, inputs: int, outputs: int, deep_supervision: bool
    ) -> FastNetwork:
        if settings.rcte_backbone == "planned":
            return super().build_student(configuration, settings, inputs, outputs, deep_supervision)
        if len(configuration.patch_size) != 2 or min(configuration.patch_size) < SMALLEST_PATCH:
            raise LungextError(
                f"The Dense U-Net takes 2d patches of at least {SMALLEST_PATCH}x{SMALLEST_PATCH}, not "
                f"{configuration.patch_size}. Configure it --from 2d with such a patch, or set rcte_backbone=planned."
            )
        return DenseUNet(inputs, outputs, deep_supervision=deep_supervision)

    def supervises_one_scale(self) -> bool:
        return self.settings.rcte_backbone == "dense_unet"

    def set_up_method(self) -> None:
        settings, plan = self.settings, self.configuration_manager
        self.supervision = SoftSupervision.of(self, settings)
        self.strong_views = StrongViews.of(self)
        self.supervised_loss = self.compile(self.supervision.at_all_scales)
        self.teacher_loss = self.compile(self.supervision.at_one_scale)
        self.consistency_loss = self.compile(self._consistency)

        _, in_plane_only, _, _ = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.augmentation = LearnedAugmentation(
            [kind for kind in (DEFORMATION, INTENSITY) if settings.rcte_transforms in (kind, "both")],
            self.num_input_channels,
            moving_axes=2 if in_plane_only else len(plan.patch_size),
            pyramid=Pyramid.of_plans(
                plan.patch_size, plan.pool_op_kernel_sizes, plan.network_arch_init_kwargs["kernel_sizes"]
            ),
        )
        for name, network in self.augmentation.networks().items():
            self.add_auxiliary(name, network, 1e-3, betas=(0.9, 0.999))

        shape = (self.unlabelled_batch_size, self.supervision.channels, *plan.patch_size)
        visits = settings.rcte_ensemble_visits if settings.rcte_teacher else 1
        self.rotation = Rotation.within(settings.rcte_ensemble_gb * 1e9, shape, visits, self.total_steps)
        self.teacher_may_follow: Tensor | None = None
        if settings.rcte_teacher:
            self.add_teacher(self.student, settings.rcte_ema)
            self.ensemble = TemporalEnsemble(self.rotation.slots, shape, settings.rcte_ensemble_momentum, self.device)
            self.resume_only["ensemble"] = self.ensemble
            self.add_recent_fit(self.supervision.channels)
            self.recent_losses = self.stateful["recent losses"] = RecentLosses(self.total_steps).to(self.device)

    def extra_streams(self, patches: PatchSource) -> dict[str, Stream]:
        if not (self.teacher or self.augmentation.generators):
            return {}
        pool, augmented = self.unlabelled_pool(), self.settings.rcte_transforms != "none"
        anchors = patches.anchors(pool, self.unlabelled_batch_size, self.rotation, seed=self.seed, augmented=augmented)
        if self.teacher:
            return {"unlabelled": anchors}
        # Only the critics read it.
        return {"unlabelled": LimitedStream(anchors, lambda step: self.augmentation.learns(step / self.total_steps))}

    def losses(self, batch: dict[str, Patches]) -> Iterator[LossGroup]:
        truth = self.supervision.true_maps(batch["labelled"]["target"][0])
        labelled = self.augmentation.of_labelled(batch["labelled"]["data"], *truth, self.share_done)
        for kind, made in labelled.generated.items():
            self.curves.record(f"mean {kind} change", made.magnitude)

        # The teacher goes first, so that its activations are gone before the student's are kept.
        taught = self.teacher(labelled.images.detach().contiguous())[0] if self.teacher else None
        logits = self.network(labelled.images.contiguous())
        supervised, finest = self.supervised_loss(logits, labelled.maps, labelled.valid)
        weight: Tensor | float = 0.0
        if taught is not None:
            weight = self._apply_reliability_rules(labelled, taught, supervised, finest)
            dice = self.recent_dice(self.supervision.found(logits[0]), labelled.maps, labelled.valid)
            if self.settings.rcte_weight_by_dice:
                weight = weight * dice
            self.curves.record("consistency weight", weight)
            # Labelled and unlabelled patches share it.
            weight = weight / 2

        if self.augmentation.learns(self.share_done):
            # No consistency is asked on these patches, or the generators would learn to please the teacher.
            yield self.augmentation.generator_loss(labelled, supervised)
            yield from self.augmentation.critic_losses(labelled, batch["unlabelled"]["data"])
        elif taught is None:
            yield LossGroup({"supervised": supervised})
        else:
            consistency = self.consistency_loss(logits[0], self.supervision.predicted_maps(taught))
            yield LossGroup({"supervised": supervised, "weighted labelled consistency": weight * consistency})
        if self.teacher:
            yield LossGroup({"unlabelled consistency": self._with_ensemble(self.teacher, batch["unlabelled"])}, weight)

    def after_step(self) -> None:
        if self.teacher:
            self.teacher.update(self.step, self.teacher_may_follow)

    @torch.no_grad()
    def _apply_reliability_rules(
        self, labelled: Changed, taught: Tensor, supervised: Tensor, finest: Tensor
    ) -> Tensor | float:
        """Decides whether the teacher follows the student in this step, and returns lambda."""
        if self.settings.rcte_reliable_teacher:
            self.teacher_may_follow = self.recent_losses.admit(self.step, self.ranks.mean(supervised))
            self.curves.record("share of teacher updates", self.teacher_may_follow.float())
        weight: Tensor | float = self.settings.rcte_weight * ramp(self.share_done / _RAMP_SHARE)
        if self.settings.rcte_reliable_student:
            teachers = self.teacher_loss(taught, labelled.maps.detach(), labelled.valid)
            trust = trust_in_teacher(self.ranks.mean(teachers), self.ranks.mean(finest))
            self.curves.record("trust in teacher", trust)
            weight = weight * trust
        return weight

    def _with_ensemble(self, teacher: Teacher, patches: Patches) -> Tensor:
        """Adds the teacher's view of the anchors to the ensemble, and returns the student's distance from that."""
        latest = self.supervision.predicted_maps(teacher(patches["anchor"])[0])
        averaged = self.ensemble.update(self.rotation.visit(self.step), latest)
        # The coordinates are deformed in place of the target, which is thus interpolated only once.
        view = self.augmentation(patches["data"], patches["coordinates"], patches["valid"], self.share_done)
        asked = View(view.images, sample_at(averaged, view.maps), view.valid)
        if self.settings.rcte_strong_views:
            asked = self.strong_views(*asked)
        return self.consistency_loss(self.network(asked.images.contiguous())[0], asked.maps, asked.valid)

    def _consistency(self, logits: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
        pair = Pair.with_maps(logits, target, valid, regions=self.supervision.regions)
        if self.settings.rcte_consistency == "mse":
            return mean_squared_error(pair)
        return noise_aware_consistency(pair, self.fit.usual_shares)
