"""An undefended model as a call from images to logits."""

import torch
from torch import Tensor, nn

from patch_env.torch_state import get_module_device
from patch_env.victims.description import VictimDescription
from patch_env.victims.modules import convert_module
from patch_env.victims.network import Network
from patch_env.victims.output_format import convert_to_logits
from patch_env.victims.probe import Declarations, probe_network


class Classifier:
    """A network and its description, which the first `probe` sets and nothing changes.

    Args:
        requested_device: the `device` argument, if the user passed one.
        live_module: the user's own module, if it may change between two calls. `network` may
            hold a converted copy of it.
        is_snapshot: whether `network` holds the user's own module for one attack or run, during
            which it does not change.
    """

    def __init__(
        self,
        network: Network,
        declared: Declarations,
        requested_device: torch.device | None,
        live_module: nn.Module | None = None,
        is_snapshot: bool = False,
    ) -> None:
        self._network = network
        self.declared = declared
        self.device = network.device
        self.requested_device = requested_device
        self.live_module = live_module
        self.is_snapshot = is_snapshot
        self.description: VictimDescription | None = None

    def get_network(self) -> Network:
        """Return the network, with the weights and device that a live module has now."""
        network = self._network
        if self.live_module is None:
            return network
        model = convert_module(self.live_module, self.requested_device)
        device = self.requested_device or get_module_device(model) or network.device
        if model is network.model and device == network.device:
            return network
        return Network(model, network.preprocessing, device, network.service)

    def create_snapshot(self) -> Classifier:
        """Return an unprobed classifier that treats a live module as fixed from now on."""
        return Classifier(
            self.get_network(), self.declared, self.requested_device, is_snapshot=True
        )

    def probe(self, images: Tensor) -> VictimDescription:
        """Return the description. The first call resolves it on the first of `images`."""
        if self.description is None:
            description = probe_network(self.get_network(), images[:1].detach(), self.declared)
            network = self._network
            if description.preprocessing != network.preprocessing:
                self._network = Network(
                    network.model, description.preprocessing, network.device, network.service
                )
            self.description = description
        return self.description

    def compute_logits(self, images: Tensor, precision: str) -> Tensor:
        """Return logits [batch, classes] for `images` [batch, 3, height, width] in [0, 1]."""
        network = self.get_network()
        images = images.to(network.device)
        try:
            with network.enable_eval_mode():
                if precision == "float32":
                    output = network.call_model(images)
                else:
                    with torch.autocast(network.device.type, torch.bfloat16):
                        output = network.call_model(images)
        except Exception as error:
            if len(images) > 1:
                error.add_note(
                    f"The victim got {len(images)} images at once. If that is too many, use "
                    "Victim(model, batch_limit=...)"
                )
            raise
        return self.convert_to_logits(output, images.shape[0])

    def convert_to_logits(self, output: object, batch_size: int) -> Tensor:
        """Return the probed model's raw `output` as logits [batch, classes] on `device`."""
        description = self.description
        if description is None:
            raise RuntimeError("the output format is unknown until Victim.probe() is called")
        return convert_to_logits(
            output, description.output_format, batch_size, description.classes, self.device
        )
