"""`Victim`: a classifier with its input size and its defences."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from patch_env.defences.defence import Defence
from patch_env.defences.filters import Filter
from patch_env.errors import InputError, require_choice, require_count
from patch_env.inputs.class_files import ClassesLike, read_classes
from patch_env.inputs.classes import Classes
from patch_env.inputs.files import Json, PathLike
from patch_env.inputs.images import (
    ImageLike,
    ResizeConfig,
    get_sample_image_path,
    open_image,
    override_resize_config,
    to_pixels,
)
from patch_env.objective import Feedback
from patch_env.patches import Canvas, Patches, paint_canvases_as_floats, to_bytes, to_unit
from patch_env.torch_state import (
    DeviceLike,
    choose_device,
    get_module_device,
    require_precision,
    reset_torch_modes,
)
from patch_env.victims.classifier import Classifier
from patch_env.victims.description import VictimDescription
from patch_env.victims.eval_mode import EvalMode
from patch_env.victims.generators import ReachableGenerators
from patch_env.victims.loaded_model import LoadedModel, LoadOptions
from patch_env.victims.loading import get_model_name, load_victim_model
from patch_env.victims.modules import convert_module
from patch_env.victims.network import Function, Network, hash_architecture, hash_weights
from patch_env.victims.outputs import create_label_logits, require_no_nan
from patch_env.victims.preprocessing import Preprocessing, parse_normalisation
from patch_env.victims.probe import Declarations, is_call_random
from patch_env.victims.service import Service

BACKENDS = ("auto", "eager", "onnxruntime", "incremental")

DEFENCE_BATCH_SIZE = 4
"""How many of a defence's images `logits` scores at once, without a `batch_limit`."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Victim:
    """An image classifier, with its preprocessing.

    It is immutable, apart from the result that `probe` caches, and threads may share it.

    Args:
        model: a name ("resnet50", "timm:NAME", "torchvision:NAME"), an .onnx file, or a module or
            callable from float RGB in [0, 1], [batch, 3, height, width], to scores
            [batch, classes], to labels, or to each image's top-k classes with their scores.
        checkpoint: a safetensors or `torch.save` file of weights for `model`.
        checkpoint_key: which of several state dicts in that file to load.
        mean, std: normalisation to apply first, for pixels in [0, 1] or in 0 to 255, in the
            model's channel order. Named models declare their own.
        size: the side, or (height, width), to resize and crop other images to.
        crop: the fraction of the resized image's side that the crop keeps. By default 0.875.
        resize: what is fitted: the short side ("center"), both ("squash") or the long ("border").
        interpolation: of that resize, by Pillow's name. By default "bilinear".
        classes: the names in order, a file of them, or a count. A model with 1,000 unnamed
            classes gets ImageNet's names.
        output: "logits", "probabilities" or "sigmoid". By default the probe detects it.
        output_name: which output of an ONNX file holds the scores.
        channels: 1 for a function that takes gray images. For a module, the probe detects it.
        channel_order: "bgr" for a model that takes blue first. By default "rgb".
        numpy: pass the callable NumPy arrays in place of tensors.
        batch_limit: the maximum number of images in one call to the model.
        retries: how many times to retry a callable's transient error, with exponential backoff.
        calls_per_second: the maximum rate of calls to a callable.
        incremental: whether ONNX Runtime and incremental inference may replace the model's
            forward pass. By default they do on a CPU, except for your own module in an env,
            which may change between steps.
        backend: "eager", "onnxruntime" or "incremental" selects that backend wherever it
            applies, even if it is slower. "auto" selects one for each candidate.
        precision: "bfloat16" is for a GPU's black-box queries. Successes are confirmed in float32.
        device: by default the best one present for a named model, a module's own device, and the
            CPU for a function or an ONNX file.
        name: the victim's name in results.

    Attributes:
        base_name: `name` without the defences.
        framing: the resize and crop; None if the victim has no size.
        filters: the defences that transform each image, outermost first.
        defence: the defence that wraps the filters and the classifier, if any.
    """

    base_name: str
    classifier: Classifier
    framing: ResizeConfig | None
    batch_limit: int | None
    incremental: bool | None
    backend: str
    precision: str
    has_checkpoint: bool
    _file_sha256: str | None
    _output_name: str | None
    filters: tuple[Filter, ...] = ()
    defence: Defence | None = None
    _has_random_filter: bool | None = None

    @reset_torch_modes()
    def __init__(
        self,
        model: PathLike | Function = "resnet50",
        *,
        checkpoint: PathLike | None = None,
        checkpoint_key: str | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        size: int | Sequence[int] | None = None,
        crop: float | None = None,
        resize: str | None = None,
        interpolation: str | None = None,
        classes: ClassesLike | None = None,
        output: str | None = None,
        output_name: str | None = None,
        channels: int | None = None,
        channel_order: str | None = None,
        numpy: bool = False,
        batch_limit: int | None = None,
        retries: int = 6,
        calls_per_second: float | None = None,
        incremental: bool | None = None,
        backend: str = "auto",
        precision: str = "float32",
        device: DeviceLike = None,
        name: str | None = None,
    ) -> None:
        incremental = _resolve_incremental(incremental, backend)
        requested_device = None if device is None else choose_device(device)
        service = Service(retries, calls_per_second)
        model = os.fspath(model) if isinstance(model, os.PathLike) else model
        user_classes = None if classes is None else read_classes(classes)
        options: Json = {
            "checkpoint": checkpoint,
            "checkpoint_key": checkpoint_key,
            "class_count": user_classes.count if user_classes else None,
            "size": size,
            "channels": channels,
            "mean": mean,
            "std": std,
            "channel_order": channel_order,
            "output_name": output_name,
            "output": output,
        }
        loaded = load_victim_model(model, LoadOptions(**options))
        if loaded.classes and isinstance(classes, int) and classes == loaded.classes.count:
            user_classes = loaded.classes  # A count does not discard the model's own names.
        network = _build_network(loaded, numpy, requested_device, service)
        declared = Declarations(
            classes=user_classes or loaded.classes,
            output_kind=loaded.output,
            channels=loaded.channels,
            is_published=loaded.is_named,
        )
        live_module = None
        is_users_object = not isinstance(model, str) and checkpoint is None
        if is_users_object and not incremental and isinstance(loaded.function, nn.Module):
            live_module = loaded.function
        vars(self).update(
            base_name=name or get_model_name(model),
            classifier=Classifier(network, declared, requested_device, live_module),
            framing=override_resize_config(loaded.framing, size, crop, resize, interpolation),
            batch_limit=None if batch_limit is None else require_count("batch_limit", batch_limit),
            incremental=incremental,
            backend=backend,
            precision=require_precision(precision, network.device),
            has_checkpoint=checkpoint is not None,
            _file_sha256=loaded.sha256,
            _output_name=output_name,
        )
        # Only a probe can count undeclared classes. A function may be a paid service, so it is
        # not called yet; a model that fails here raises the same error at its first use.
        is_onnx_file = loaded.sha256 is not None
        if self.framing and not declared.classes and (network.is_torch or is_onnx_file):
            with suppress(Exception):
                self.probe()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # Copies of an env use the same victim.

    def _replace_fields(self, **changes: object) -> Self:
        """`dataclasses.replace`, without loading the model again."""
        victim = object.__new__(type(self))
        vars(victim).update(vars(self), **changes)
        return victim

    def replace(
        self,
        *,
        precision: str | None = None,
        base_name: str | None = None,
        backend: str | None = None,
    ) -> Self:
        """Return a victim on the same classifier, with those arguments that are not None."""
        return self._replace_fields(
            precision=require_precision(precision or self.precision, self.device),
            base_name=base_name or self.base_name,
            backend=backend or self.backend,
            incremental=_resolve_incremental(None, backend) if backend else self.incremental,
        )

    @reset_torch_modes()
    def create_snapshot(self) -> Self:
        """Return a victim for one attack or run, during which the caller must not change the model.

        The weights are not copied. The promise lets backends export the model and cache results.
        """
        if self.classifier.live_module is None:
            return self
        return self._replace_fields(classifier=self.classifier.create_snapshot())

    def add_defences(self, filters: Sequence[Filter], defence: Defence | None = None) -> Self:
        """Return this victim behind `filters`, the first outermost, all wrapped by `defence`."""
        if not (filters or defence):
            return self
        if self.defence:
            raise InputError(
                f"{self.defence.name} must be the first defence, which is the outermost"
            )
        return self._replace_fields(
            filters=(*filters, *self.filters), defence=defence, _has_random_filter=None
        )

    @property
    def inner(self) -> Self:
        """The victim that `defence` wraps, with its filters; itself if there is no `defence`."""
        return self._replace_fields(defence=None) if self.defence else self

    @property
    def undefended(self) -> Self:
        """The victim without `defence` and `filters`."""
        if not self.defence_names:
            return self
        return self._replace_fields(defence=None, filters=(), _has_random_filter=None)

    @property
    def defence_names(self) -> list[str]:
        """Outermost first. A robustly trained model, such as `shape`, is not among them."""
        return [defence.name for defence in (self.defence, *self.filters) if defence]

    @property
    def name(self) -> str:
        return "+".join([*self.defence_names, self.base_name])

    @property
    def certified_area(self) -> float | None:
        """The largest patch that `defence` can certify against, in percent of the image."""
        return self.defence.certified_area if self.defence else None

    @property
    def has_user_filter(self) -> bool:
        return any(image_filter.is_user_defined for image_filter in self.filters)

    @property
    def device(self) -> torch.device:
        return self.classifier.device

    @property
    def network(self) -> Network:
        return self.classifier.get_network()

    @property
    def is_published(self) -> bool:
        """Whether the model is a library's, loaded by name."""
        return self.classifier.declared.is_published

    @property
    def is_snapshot(self) -> bool:
        return self.classifier.is_snapshot

    @property
    def size(self) -> tuple[int, int]:
        """The input's (height, width); 224 x 224 if the victim has no size."""
        return self.framing.size if self.framing else (224, 224)

    @property
    def mean_color(self) -> Tensor:
        """uint8 RGB [3]. See `Preprocessing.mean_color`."""
        return self.network.preprocessing.mean_color

    @property
    def architecture(self) -> str | None:
        """A hash of the layers' sizes; None for a function."""
        return hash_architecture(self.network)

    @property
    def classes(self) -> Classes:
        """The declared classes, or else those that the probe found."""
        return self.classifier.declared.classes or self._get_description().classes

    @property
    def feedback(self) -> Feedback:
        """The most that a query of this probed victim reveals: "scores", "top5" or "label"."""
        if self.defence:
            return "label"
        return self._get_description().feedback

    def _get_description(self) -> VictimDescription:
        if self.classifier.description is None:
            raise InputError(
                f"victim {self.name} has not run yet, so its output is unknown: call its probe() "
                "first. Only `classes` can be declared, as Victim(model, classes=...)"
            )
        return self.classifier.description

    @reset_torch_modes(gradients=False)
    def probe(self, pixels: Tensor | None = None) -> VictimDescription:
        """Return the description. Only the first call runs the model and the user's filters.

        Args:
            pixels: the image to run them on, uint8 [3, height, width]. By default the sample
                image, at `size`.
        """
        if self.classifier.description is None or self._has_random_filter is None:
            if pixels is None:
                pixels = to_pixels(open_image(get_sample_image_path()).resize(self.size[::-1]))
            image = to_unit(pixels[None])
            self.classifier.probe(image)
            vars(self)["_has_random_filter"] = self._probe_filters(image)
        description = self._get_description()
        is_random = description.is_random or bool(self._has_random_filter)
        return replace(description, feedback=self.feedback, is_random=is_random)

    def _probe_filters(self, image: Tensor) -> bool:
        """Return whether a user's filter is random on `image` [1, 3, h, w]. Ours never are."""
        if not self.has_user_filter:
            return False

        def filter_image() -> Tensor:
            return self.apply_filters(image.clone())

        functions = [image_filter.function for image_filter in self.filters]
        generators = ReachableGenerators(functions, self.device)
        # A filter may act on few images, so two equal outputs do not rule out a hidden generator.
        return generators.has_hidden_generator or is_call_random(
            filter_image, filter_image(), generators
        )

    def resolve_classes(self, images: Iterable[ImageLike] = ()) -> Classes:
        """Return the classes. If they are unknown, probe on the first readable of `images`."""
        if self.classifier.declared.classes or self.classifier.description:
            return self.classes
        for image in images:
            try:
                pixels = self.prepare(image)
            except InputError:  # Its own task reports the unreadable image.
                continue
            return self.probe(pixels).classes
        return self.probe().classes

    def resolve_class_identity(self) -> str | None:
        """Return `Classes.identity`; None without a size, which a probe would have to guess."""
        return self.resolve_classes().identity if self.framing else None

    def describe(self) -> Json:
        """Return what identifies this victim in a run's settings. This may probe it."""
        class_identity = self.resolve_class_identity()
        network = self.network
        has_weights = isinstance(network.model, nn.Module)
        identity: Json = {
            "victim": self.name,
            "weights_sha256": hash_weights(network) if has_weights else self._file_sha256,
            "architecture": hash_architecture(network),
            "framing": self.framing and asdict(self.framing),
            "classes": class_identity,
        }
        # The defaults are omitted, so that runs stored without these keys still match.
        if network.preprocessing.channel_order != "rgb":
            identity["channel_order"] = network.preprocessing.channel_order
        if self._output_name is not None:
            identity["output_name"] = self._output_name
        return identity

    def prepare(self, image: ImageLike) -> Tensor:
        """Return `image` resized and cropped for this victim, as uint8 [3, height, width]."""
        opened = open_image(image)
        return to_pixels(self.framing(opened) if self.framing else opened)

    def apply_filters(self, images: Tensor) -> Tensor:
        """Return `images` [batch, 3, height, width] in [0, 1] after `filters`, on `device`."""
        images = images.to(self.device)
        functions = [
            image_filter.function for image_filter in self.filters if image_filter.is_user_defined
        ]
        with EvalMode(functions, self.device):
            for image_filter in self.filters:
                images = image_filter(images)
        return images

    def logits(self, images: Tensor, precision: str = "float32") -> Tensor:
        """Return eager logits [batch, classes] for `images` [batch, 3, height, width] in [0, 1].

        Behind `defence` they encode only the predicted label, have no gradient, and are computed
        in float32 whatever `precision` is.
        """
        with reset_torch_modes():
            return self.compute_logits(images, precision)

    def compute_logits(self, images: Tensor, precision: str) -> Tensor:
        """`logits`, for a caller that is already within `reset_torch_modes`."""
        self.classifier.probe(images)
        if self.defence:
            return self._compute_defended_logits(self.defence, images)
        if self.filters:
            images = self.apply_filters(images)
        return self.classifier.compute_logits(images, precision)

    @torch.no_grad()
    def _compute_defended_logits(self, defence: Defence, images: Tensor) -> Tensor:
        inner = self.inner
        batch_size = self.batch_limit or DEFENCE_BATCH_SIZE

        def classify(canvas: Canvas, patches: Patches) -> Tensor:
            patched = paint_canvases_as_floats([canvas] * len(patches), patches, self.device)
            return torch.cat([inner.logits(batch) for batch in patched.split(batch_size)])

        canvases = map(Canvas, to_bytes(images.cpu()))
        predictions = (defence.predict(classify, canvas, self.mean_color) for canvas in canvases)
        return torch.stack([create_label_logits(*prediction) for prediction in predictions])

    @torch.no_grad()
    def predict(self, pixels: Tensor) -> Tensor:
        """Return the eager float32 logits [classes], on the CPU, for one image [3, h, w]."""
        logits = self.logits(to_unit(pixels[None].clone()))[0].cpu()
        require_no_nan(logits.log_softmax(0).numpy())
        return logits

    def convert_to_logits(self, output: object, batch_size: int) -> Tensor:
        """Return the probed model's raw `output` as logits [batch, classes]."""
        return self.classifier.convert_to_logits(output, batch_size)


def _resolve_incremental(incremental: bool | None, backend: str) -> bool | None:
    """Return whether the fast backends are allowed, or None for the default rule."""
    require_choice("backend", backend, BACKENDS)
    if backend == "auto":
        return incremental
    if incremental is not None:
        raise InputError(f"pass either backend={backend!r} or incremental={incremental}, not both")
    return backend != "eager"


def _build_network(
    loaded: LoadedModel, uses_numpy: bool, requested_device: torch.device | None, service: Service
) -> Network:
    """Return `loaded` on `requested_device`, or by default where `Victim` documents."""
    model = loaded.function
    target_device = requested_device or (choose_device(None) if loaded.is_named else None)
    if isinstance(model, nn.Module):
        model = convert_module(model, target_device)
    device = target_device or get_module_device(model) or torch.device("cpu")
    mean, std = parse_normalisation(loaded.mean, loaded.std)
    preprocessing = Preprocessing(mean, std, loaded.channels or 3, loaded.channel_order, uses_numpy)
    return Network(model, preprocessing, device, service)
