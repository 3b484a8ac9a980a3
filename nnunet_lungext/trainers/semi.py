"""Our own recipe: a teacher's hard labels, learned under strong augmentation."""

from collections.abc import Iterator

from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from torch import Tensor

from nnunet_lungext.losses.pairing import Pair
from nnunet_lungext.losses.segmentation import cross_entropy, damped_dice
from nnunet_lungext.settings import CommonSettings
from nnunet_lungext.settings.semi import SemiSettings
from nnunet_lungext.trainers.base import LungextTrainer
from nnunet_lungext.training.batches import Patches, Stream
from nnunet_lungext.training.optimisation import LossGroup
from nnunet_lungext.training.sampling.loader import LimitedStream
from nnunet_lungext.training.sampling.source import PatchSource
from nnunet_lungext.training.soft_supervision import SoftSupervision
from nnunet_lungext.training.strong_views import StrongViews, View
from nnunet_lungext.training.warping import sample_at

# Shares of the run. Until the first, the teacher knows too little to be asked.
_RAMP_STARTS, _RAMP_ENDS = 0.2, 0.4


class nnUNetTrainerLungSemi(LungextTrainer):
    """Minimises L_sup + lambda * (damped Dice + cross-entropy against the teacher's labels). See docs/semi.md."""

    settings_groups = (CommonSettings, SemiSettings)

    def set_up_method(self) -> None:
        self.supervision = SoftSupervision.of(self, self.settings)
        self.strong_views = StrongViews.of(self)
        self.multiscale_loss = self.compile(self.supervision.at_all_scales)
        self.add_recent_fit(self.supervision.channels)
        self.add_teacher(self.student, self.settings.semi_ema)

    def compute_ramp(self, step: int) -> float:
        """Returns a value in [0, 1] that rises linearly between the two fractions of the run."""
        return min(1, max(0, (step / self.total_steps - _RAMP_STARTS) / (_RAMP_ENDS - _RAMP_STARTS)))

    def build_labelled_stream(self, patches: PatchSource, cases: nnUNetBaseDataset) -> Stream:
        # From the start, strong views would delay the first lesions that the teacher finds.
        return patches.labelled(cases, strong_probability=self.compute_ramp)

    def extra_streams(self, patches: PatchSource) -> dict[str, Stream]:
        # CutMix needs a batch size of at least 2. Without it, false positives in the pseudo-labels accumulate.
        views = patches.rotated_views(self.unlabelled_pool(), max(2, self.unlabelled_batch_size))
        return {"unlabelled": LimitedStream(views, lambda step: self.compute_ramp(step) > 0)}

    def losses(self, batch: dict[str, Patches]) -> Iterator[LossGroup]:
        supervision, ramp = self.supervision, self.compute_ramp(self.step)
        labelled = View(batch["labelled"]["data"], *supervision.true_maps(batch["labelled"]["target"][0]))
        if batch["labelled"]["strong"]:
            labelled = self.strong_views(*labelled, mixed=False)
        logits = self.network(labelled.images)
        dice = self.recent_dice(supervision.found(logits[0]), labelled.maps, labelled.valid)
        yield LossGroup({"supervised": self.multiscale_loss(logits, labelled.maps, labelled.valid)[0]})

        if self.teacher and ramp > 0:
            unlabelled = batch["unlabelled"]
            taught = supervision.found(self.teacher(unlabelled["anchor"])[0])
            weight = self.settings.semi_weight * ramp * dice
            self.curves.record("unlabelled weight", weight)
            self.curves.record("foreground share in unlabelled", taught.amax(1).mean())
            pseudo_labels = sample_at(taught, unlabelled["coordinates"], mode="nearest")
            view, count = self.strong_views(unlabelled["data"], pseudo_labels), self.unlabelled_batch_size
            logits, target = self.network(view.images[:count]), view.maps[:count]
            loss, _ = self.multiscale_loss(logits, target, None, self._pseudo_label_loss)
            yield LossGroup({"pseudo-label": loss}, weight)

    def _pseudo_label_loss(self, pair: Pair) -> Tensor:
        return damped_dice(pair, self.fit.usual_shares) + cross_entropy(pair)
