"""The base of all our trainers. It owns the networks, precision, loaders and the step."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_lungext import compat
from nnunet_lungext.datasets.laterality import has_lateral_labels
from nnunet_lungext.networks.fast import FastNetwork, FastUNet, compute_dtype
from nnunet_lungext.paths import raw_folder_at_hand
from nnunet_lungext.planning.configure import resolve_configuration
from nnunet_lungext.settings import CommonSettings, Settings, SettingsGroup
from nnunet_lungext.threads import limit_torch_threads
from nnunet_lungext.trainers.resumable import ResumableTrainer
from nnunet_lungext.training import command_line, optimisation, refusals
from nnunet_lungext.training.batches import Patches, Stream, derived_seed, seed_generators
from nnunet_lungext.training.compilation import Function, compile_static
from nnunet_lungext.training.inventory import Inventory, names_patients, take_inventory
from nnunet_lungext.training.mirroring import select_side_preserving_axes
from nnunet_lungext.training.optimisation import STUDENT, LossGroup
from nnunet_lungext.training.planned_network import planned_unet
from nnunet_lungext.training.pool import UnlabelledPool, open_pool
from nnunet_lungext.training.pretrained import PretrainedWeights, inspect_pretrained_weights
from nnunet_lungext.training.ranks import Ranks
from nnunet_lungext.training.recent_fit import RECENT_FIT, RecentFit
from nnunet_lungext.training.sampling.loader import BatchLoader, load_batches
from nnunet_lungext.training.sampling.source import PatchSource
from nnunet_lungext.training.supervised_loss import supervised_loss
from nnunet_lungext.training.teacher import Teacher

_CUDA = torch.device("cuda")
_MAX_READ_THREAD_COUNT = 4


class LungextTrainer(ResumableTrainer):
    """A method overrides the hooks in the first section, and `losses` at least.

    Under DDP, each rank sees its share of a batch, and whatever steers an update must go by `ranks.mean`.

    Attributes:
        training_cases: The labelled cases that this fold trains on.
        held_out_cases: The validation cases. Fold `all` validates on its training cases, and so has none.
    """

    # The groups of settings that this trainer reads. Their values are stored with the model, defaults included.
    settings_groups: ClassVar[tuple[type[SettingsGroup], ...]] = (CommonSettings,)
    # Where its defaults differ from those of the groups.
    own_defaults: ClassVar[dict[str, Any]] = {}

    teacher: Teacher | None = None
    dataset_class: Any
    network: Any
    loss: Any
    _inventory: Inventory | None = None
    _pretrained: PretrainedWeights | None = None

    # ---- What a method provides

    @classmethod
    def build_student(
        cls, configuration: ConfigurationManager, settings: Settings, inputs: int, outputs: int, deep_supervision: bool
    ) -> FastNetwork:
        """Returns the network that is delivered. Prediction calls this too, with nothing but the stored plans."""
        return FastUNet(planned_unet(configuration, inputs, outputs, deep_supervision=deep_supervision))

    def supervises_one_scale(self) -> bool:
        """Whether only the finest output gets a loss, as in a network without nnU-Net's deep supervision."""
        return False

    def set_up_method(self) -> None:
        """Builds teachers and auxiliary networks, once the student exists."""

    def build_labelled_stream(self, patches: PatchSource, cases: nnUNetBaseDataset) -> Stream:
        return patches.labelled(cases)

    def extra_streams(self, patches: PatchSource) -> dict[str, Stream]:
        """Returns the streams that each batch holds beside `labelled`."""
        return {}

    def losses(self, batch: dict[str, Patches]) -> Iterator[LossGroup]:
        """Yields one step's losses. Each group is backpropagated before the next is computed."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Runs after the optimisers, while `step` is still the number of the step just taken."""
        if self.teacher is not None:
            self.teacher.update(self.step)

    # ---- What a method may use

    @property
    def share_done(self) -> float:
        return self.step / self.total_steps

    @property
    def unlabelled_batch_size(self) -> int:
        """This rank's share."""
        return len(self.ranks.share(self.settings.unlabelled_batch_size or self.configuration_manager.batch_size))

    def compile(self, function: Function) -> Function:
        """Compiles a loss or a network wherever nnU-Net compiles its own network."""
        return compile_static(function) if self._do_i_compile() else function

    def add_teacher(self, student: nn.Module, decay: float) -> None:
        self.teacher = Teacher(student, decay, self.total_steps, compiled=self._do_i_compile())
        self.stateful["teacher"] = self.teacher.network

    def add_recent_fit(self, channels: int) -> None:
        self.fit = self.stateful[RECENT_FIT] = RecentFit(channels, self.total_steps, self.ranks)

    def recent_dice(self, found: torch.Tensor, true: torch.Tensor, valid: torch.Tensor | None) -> torch.Tensor:
        """Adds this step's labelled patches to the recent fit, and logs and returns its Dice."""
        self.fit.note(self.step, found, true, valid)
        dice = self.fit.dice
        self.curves.record("Dice on labelled", dice)
        return dice

    def add_auxiliary(self, name: str, network: FastNetwork, learning_rate: float, betas: tuple[float, float]) -> None:
        """Moves a network to the device and gives it an Adam optimiser, which a `LossGroup` can train by `name`."""
        network.accelerate(self.settings.precision).to(self.device)
        # In place, so that the caller's reference and the checkpoint keys stay valid.
        network.forward = self.compile(network.forward)  # type: ignore[method-assign]
        self.updater.optimizers[name] = torch.optim.Adam(network.parameters(), learning_rate, betas, fused=True)
        self._auxiliaries.append(network)
        self.stateful |= {name: network, f"{name} optimizer": self.updater.optimizers[name]}

    def inventory(self) -> Inventory:
        """Lists the unlabelled scans, the PET and the patients."""
        if self._inventory is None:
            self._inventory = take_inventory(self.plans_manager.dataset_name, self.dataset_json)
        return self._inventory

    def record_seen_cases(self, cases: Iterable[str]) -> None:
        """Records in the checkpoints that these cases and their patients are trained on."""
        has_patients = names_patients(self.plans_manager.dataset_name)
        self.seen_data.add_cases(cases, self.inventory().patients if has_patients else {})

    def unlabelled_pool(self) -> UnlabelledPool:
        """Preprocesses the unlabelled scans if need be, and returns those that this fold may train on."""
        inventory = self.inventory()
        pool = self.resources.enter_context(
            open_pool(self.plans_manager, self.configuration_manager, self.dataset_json, inventory, self.held_out_cases)
        )
        self.record_seen_cases(pool.identifiers)
        left_out = len(inventory.unlabelled) - len(pool.identifiers)
        self.print_to_log_file(
            f"Training on {len(pool.identifiers)} unlabelled scans; {left_out} of validation or test patients left out."
        )
        return pool

    # ---- nnU-Net's hooks

    @refusals.without_traceback()
    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = _CUDA
    ) -> None:
        resolved = resolve_configuration(plans, configuration)
        self.settings = Settings.from_configuration(resolved.configuration, self.own_defaults)
        refusals.refuse_unsupported(resolved, device)
        refusals.reject_invalid_mirror_axes(resolved, self.settings)
        self.ranks = Ranks(device)
        refusals.refuse_too_many_ranks(self.ranks, resolved, self.settings)
        # With every default written out, a later release that changes one still rebuilds this network. And since no
        # cascade follows, validation need not export for one.
        stored = self.settings.as_configuration(self.settings_groups) | {"next_stage": None}
        plans["configurations"][configuration].update(stored)
        super().__init__(plans, configuration, fold, dataset_json, device)

        self.initial_lr = optimisation.learning_rate(self.settings)
        self.weight_decay = self.settings.weight_decay
        self.training_cases: set[str] = set()
        self.held_out_cases: set[str] = set()
        self._auxiliaries: list[nn.Module] = []
        fp16 = compute_dtype(self.settings.precision, self.device.type) == torch.float16
        self.updater = self.stateful["loss scales"] = optimisation.Updater(self.ranks, fp16=fp16)
        self.grad_scaler = None

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        # This is all of our code that runs in nnUNetv2_predict.
        limit_torch_threads()
        with refusals.without_traceback():
            settings = Settings.from_configuration(configuration_manager.configuration, cls.own_defaults)
            return cls.build_student(
                configuration_manager, settings, num_input_channels, num_output_channels, enable_deep_supervision
            ).accelerate(settings.precision)

    @refusals.without_traceback()
    def initialize(self) -> None:
        with self.results.one_at_a_time():
            refusals.refuse_missing_data(
                self.plans_manager,
                self.configuration_manager,
                self.configuration_name,
                self.fold,
                self.dataset_json["numTraining"],
            )
        seed_generators(derived_seed(self.run_seed, "weights"), self.device)
        super().initialize()
        self.dataset_class = compat.restrict_dataset_class(self.dataset_class)
        if pretrained_file := command_line.train_flags().pretrained_weights:
            self._pretrained = inspect_pretrained_weights(pretrained_file, self.network)
        self.updater.optimizers[STUDENT] = self.optimizer
        self.network, self.loss = self.compile(self.student), self.compile(self.loss)
        self.set_up_method()

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        optimizer = optimisation.student_optimizer(self.network, self.settings)
        return optimizer, optimisation.learning_rate_schedule(optimizer, self.settings)

    def _build_loss(self) -> nn.Module:
        at_all_scales = super()._build_loss()
        if self.ranks.count > 1:
            compat.sum_batch_dice_over_ranks(at_all_scales.loss.dc)
        at_all_scales.loss = supervised_loss(self.settings, at_all_scales.loss, self.label_manager)
        # NumPy scalars would break the compiled graph.
        at_all_scales.weight_factors = tuple(map(float, at_all_scales.weight_factors))
        if self.supervises_one_scale():
            at_all_scales.weight_factors = (1.0, *[0.0] * (len(at_all_scales.weight_factors) - 1))
        return at_all_scales

    def get_dataloaders(self) -> tuple[BatchLoader, BatchLoader]:
        training, validation = self.get_tr_and_val_datasets()
        self.training_cases = set(training.identifiers)
        self.held_out_cases = set(validation.identifiers) - self.training_cases
        if names_patients(self.plans_manager.dataset_name):
            refusals.refuse_shared_patients(self.inventory(), self.fold, self.training_cases, self.held_out_cases)
        if self._pretrained:
            self._accept_pretrained_weights(self._pretrained)
        self.record_seen_cases(self.training_cases)
        patches = PatchSource(self, cache_bytes=self.settings.cache_gb * 1e9)
        self.streams = {"labelled": self.build_labelled_stream(patches, training), **self.extra_streams(patches)}
        per_epoch = self.num_val_iterations_per_epoch
        validation_steps = range(self.current_epoch * per_epoch, self.num_epochs * per_epoch)
        return (
            self.create_loader(self.streams, range(self.step, self.total_steps)),
            self.create_loader({"validation": patches.validation(validation)}, validation_steps),
        )

    def _accept_pretrained_weights(self, pretrained: PretrainedWeights) -> None:
        dataset_name = self.plans_manager.dataset_name
        if pretrained.source["dataset"] == dataset_name or not self.settings.pretrained_on_other_patients:
            patients, held_out = {}, self.held_out_cases
            # Without a table of patients, the raw dataset may still hold test cases.
            if names_patients(dataset_name) or raw_folder_at_hand(dataset_name):
                patients, held_out = self.inventory().patients, held_out | set(self.inventory().test_cases)
            pretrained.reject_held_out_cases(held_out, patients, dataset_name)
            self.seen_data = pretrained.seen_data
        for warning in pretrained.list_warnings(self.configuration_manager.spacing):
            self.print_to_log_file(warning)
        self.pretrained_from = pretrained.source
        self.print_to_log_file(f"Starting from the weights in {pretrained.path}: {pretrained.source}")

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, bool, Any, tuple[int, ...]]:
        rotation, dummy_2d, enlarged_size, mirror_axes = (
            super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        if self.settings.mirror_axes is not None:
            mirror_axes = tuple(sorted(set(self.settings.mirror_axes)))
        elif has_lateral_labels(self.dataset_json["labels"]):
            mirror_axes = select_side_preserving_axes(self.plans_manager, len(enlarged_size), rotation)
            self.print_to_log_file(f"The labels distinguish left from right, so mirror_axes is {list(mirror_axes)}.")
        # nnU-Net's predictor fails on an empty tuple.
        self.inference_allowed_mirroring_axes = mirror_axes or None
        return rotation, dummy_2d, enlarged_size, mirror_axes

    def create_loader(self, streams: dict[str, Stream], steps: range) -> BatchLoader:
        thread_count = min(get_allowed_n_proc_DA(), self.own_cores, _MAX_READ_THREAD_COUNT)
        return load_batches(streams, steps, seed=self.seed, device=self.device, thread_count=thread_count)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.step == 0:
            # Only now has nnU-Net loaded any pretrained weights. Without a seed, each rank has also drawn its own.
            networks = nn.ModuleList([self.student, *self._auxiliaries])
            self.ranks.copy_from_first(networks.parameters())
            if self.teacher is not None:
                self.teacher.copy_student()

    def plot_network_architecture(self) -> None:
        """nnU-Net's attempt only ever logs that it failed."""

    def train_step(self, batch: dict[str, Patches]) -> dict[str, torch.Tensor]:
        seed_generators(derived_seed(self.seed, "step", self.step), self.device)
        student_losses = []
        with optimisation.sound_statistics([self.student, *self._auxiliaries], self.ranks):
            for group in self.losses(batch):
                loss = self.updater.backward(group)
                if STUDENT in group.trains:
                    student_losses.append(loss)
                for name, term in group.terms.items():
                    self.curves.record(f"{name} loss", term)
        for name, skipped in self.updater.step().items():
            self.curves.record(f"skipped {name} steps", skipped)
        self.after_step()
        self.step += 1
        total = torch.stack(student_losses).sum()
        self.curves.record("total loss", total)
        return {"loss": total}
