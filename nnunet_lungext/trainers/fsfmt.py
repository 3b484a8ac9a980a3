"""FSFMT-Net: a mean teacher with feature selection and fusion, and a discriminator."""

from collections.abc import Iterator

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor, nn
from torch.nn import functional

from nnunet_lungext.errors import LungextError
from nnunet_lungext.losses.adversarial import fooling_loss
from nnunet_lungext.losses.consistency import multiscale_consistency, probabilities, with_clipped_noise
from nnunet_lungext.losses.pooled_scales import PooledScalesLoss
from nnunet_lungext.networks.fsfmt.discriminator import Discriminator
from nnunet_lungext.networks.fsfmt.segmenter import FsfmtSegmenter
from nnunet_lungext.settings import CommonSettings, Settings
from nnunet_lungext.settings.fsfmt import FsfmtSettings
from nnunet_lungext.trainers.base import LungextTrainer
from nnunet_lungext.training.batches import Patches, Stream
from nnunet_lungext.training.optimisation import LossGroup
from nnunet_lungext.training.planned_network import planned_unet
from nnunet_lungext.training.sampling.source import PatchSource
from nnunet_lungext.training.schedules import kernel_temperature, ramp
from nnunet_lungext.training.soft_supervision import SoftSupervision
from nnunet_lungext.training.strong_views import StrongViews
from nnunet_lungext.training.teacher import Teacher

_RAMP_SHARE = 0.2
_DISCRIMINATOR = "discriminator"


class nnUNetTrainerFSFMT(LungextTrainer):
    """Minimises L_sup + ramp * (w_con * L_con + w_adv * L_adv). See docs/fsfmt.md."""

    settings_groups = (CommonSettings, FsfmtSettings)

    @classmethod
    def build_student(
        cls, configuration: ConfigurationManager, settings: Settings, inputs: int, outputs: int, deep_supervision: bool
    ) -> FsfmtSegmenter:
        stages = len(configuration.pool_op_kernel_sizes)
        for name, highest in (("fsfmt_fsfm_level", stages - 2), ("fsfmt_scales", stages)):
            if (getattr(settings, name) or 0) > highest:
                raise LungextError(f"In a network of {stages} stages, the setting '{name}' can be {highest} at most.")
        if settings.fsfmt_afs == "voxel" and inputs > 1:
            raise LungextError(f"fsfmt_afs=voxel takes one image channel, not {inputs}. Set it to channel or off.")
        return FsfmtSegmenter(
            planned_unet(configuration, inputs, outputs, deep_supervision=deep_supervision),
            three_inputs=settings.fsfmt_three_inputs,
            fsfm_level=settings.fsfmt_fsfm_level if settings.fsfmt_fsfm else None,
            bottom_head=settings.fsfmt_scales == stages,
        )

    def _build_loss(self) -> nn.Module:
        loss = super()._build_loss()
        return (
            PooledScalesLoss(loss.get_submodule("loss"), self.settings.fsfmt_scales)
            if self.settings.fsfmt_scales
            else loss
        )

    def set_up_method(self) -> None:
        settings, encoder = self.settings, self.student.encoder
        if settings.fsfmt_teacher:
            self.add_teacher(self.student, settings.fsfmt_ema)
            self.strong_views = StrongViews.of(self)
            self.supervision = SoftSupervision.of(self, settings)
            self.consistency_loss = self.compile(multiscale_consistency)
            if settings.fsfmt_weight_by_dice:
                self.add_recent_fit(self.supervision.channels)
        if settings.fsfmt_discriminator:
            self.discriminator = Discriminator(
                self.num_input_channels,
                self.label_manager.num_segmentation_heads,
                encoder.strides,
                first_width=2 * encoder.output_channels[0],
                settings=settings,
            )
            rate = settings.fsfmt_discriminator_learning_rate
            self.add_auxiliary(_DISCRIMINATOR, self.discriminator, rate, betas=(0.9, 0.99))

    def extra_streams(self, patches: PatchSource) -> dict[str, Stream]:
        if not (self.settings.fsfmt_teacher or self.settings.fsfmt_discriminator):
            return {}
        return {"unlabelled": patches.unlabelled(self.unlabelled_pool(), self.unlabelled_batch_size)}

    @property
    def unlabelled_ramp(self) -> float:
        return ramp(self.share_done / _RAMP_SHARE)

    @property
    def temperature(self) -> float:
        return kernel_temperature(self.share_done if self.settings.fsfmt_anneal else 0)

    def losses(self, batch: dict[str, Patches]) -> Iterator[LossGroup]:
        labelled, regions = batch["labelled"], self.label_manager.has_regions
        labelled_logits = self.network(labelled["data"])
        yield LossGroup({"supervised": self.loss(labelled_logits, labelled["target"])})
        if "unlabelled" not in batch:
            return

        settings, images, terms = self.settings, batch["unlabelled"]["data"], {}
        # The teacher goes first, so that its activations are gone before the student's are kept.
        if self.teacher:
            weight = self._consistency_weight(labelled_logits[0], labelled["target"][0])
            images, targets = self._asked(self.teacher, images)
        logits = self.network(self._perturbed(images, "student"))
        if self.teacher:
            consistency = self.consistency_loss(logits, targets, self.loss.weight_factors, regions=regions)
            terms["weighted consistency"] = weight * consistency
        if settings.fsfmt_discriminator:
            predicted = probabilities(logits[0], regions=regions)
            fooling = fooling_loss(self._run_discriminator(images, predicted, training=False))
            terms["weighted adversarial"] = settings.fsfmt_adversarial_weight * fooling
        self.curves.record("unlabelled ramp", self.unlabelled_ramp)
        yield LossGroup(terms, self.unlabelled_ramp)

        if settings.fsfmt_discriminator:
            # Shown patches that were forced to hold a lesion, it would learn that a lesion means "labelled", and teach
            # the student to invent some. nnU-Net forces only the last samples of a batch.
            unforced = self.unforced_here
            real_images, real_logits = labelled["data"][:unforced], labelled_logits[0][:unforced].detach()
            if self.teacher and settings.fsfmt_strong_views and unforced:
                # Nor may the traces of a strong view, in the image or in the prediction, tell the two kinds apart.
                with torch.no_grad():
                    real_images = self.strong_views(real_images, real_images[:, :0]).images
                    real_logits = self.network(real_images)[0]
            real = probabilities(real_logits, regions=regions)
            both = torch.cat([real_images, images]), torch.cat([real, predicted.detach()])
            yield self._discriminator_loss(*both, labelled=unforced)

    def _consistency_weight(self, logits: Tensor, target: Tensor) -> Tensor | float:
        if not self.settings.fsfmt_weight_by_dice:
            return self.settings.fsfmt_weight
        dice = self.recent_dice(self.supervision.found(logits), *self.supervision.true_maps(target))
        return self.settings.fsfmt_weight * dice

    def _asked(self, teacher: Teacher, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns what the student is to see, and the teacher's probabilities for that at each scale."""
        scales = teacher(self._perturbed(images, "teacher"))
        sharpening, regions = self.settings.fsfmt_sharpening, self.label_manager.has_regions
        if not self.settings.fsfmt_strong_views:
            return images, [probabilities(sharpening * logits, regions=regions) for logits in scales]
        images, finest, _ = self.strong_views(images, probabilities(sharpening * scales[0], regions=regions))
        return images, [functional.interpolate(finest, scale.shape[2:], mode="area") for scale in scales]

    def _perturbed(self, images: Tensor, side: str) -> Tensor:
        noisy = self.settings.fsfmt_noise in (side, "both")
        return with_clipped_noise(images, self.settings.fsfmt_noise_sd) if noisy else images

    def _run_discriminator(self, images: Tensor, predicted: Tensor, *, training: bool) -> Tensor:
        # A compiled backward pass computes the gradient of every parameter that requires one.
        self.discriminator.train(training).requires_grad_(training)
        # As a Python number, each new temperature would compile another graph.
        return self.discriminator(images, predicted, images.new_full((), self.temperature))

    def _discriminator_loss(self, images: Tensor, predicted: Tensor, *, labelled: int) -> LossGroup:
        """The first `labelled` samples are the real ones."""
        verdicts = self._run_discriminator(images, predicted, training=True)
        real, fake = verdicts[:labelled], verdicts[labelled:]
        foreground = (predicted.amax(1) if self.label_manager.has_regions else 1 - predicted[:, 0]) > 0.5
        gauges = {
            "discriminator accuracy on labelled": real > 0,
            "discriminator accuracy on unlabelled": fake < 0,
            "foreground share in labelled": foreground[:labelled],
            "foreground share in unlabelled": foreground[labelled:],
        }
        for name, hits in gauges.items():
            self.curves.record(name, hits.float().mean())
        self.curves.record("temperature", self.temperature)
        # A rank may hold no real sample. In the mean over all ranks, the real ones weigh as much as the fake ones.
        on_real = labelled * self.ranks.count / self.unforced_in_batch * fooling_loss(real) if labelled else 0
        return LossGroup({_DISCRIMINATOR: on_real + fooling_loss(-fake)}, trains=(_DISCRIMINATOR,))
