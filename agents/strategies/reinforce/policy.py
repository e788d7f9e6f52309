"""The paper's policy (Eq. 5): an LSTM that emits an action one integer at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

HIDDEN_SIZE = 30


class LSTMPolicy(nn.Module):
    """Each step has its own output head, and its own embedding of the previous step's integer.

    Args:
        sizes: the number of values of each integer of an action.
        seed: fixes the initial weights and the samples. Torch's global generator is unchanged.
    """

    initial_input: Tensor

    def __init__(self, sizes: Sequence[int], seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.register_buffer("initial_input", torch.randn(1, HIDDEN_SIZE))
            self.cell = nn.LSTMCell(HIDDEN_SIZE, HIDDEN_SIZE)
            self.embeddings = nn.ModuleList(nn.Embedding(size, HIDDEN_SIZE) for size in sizes[:-1])
            self.heads = nn.ModuleList(nn.Linear(HIDDEN_SIZE, size) for size in sizes)
            self._generator = torch.Generator().set_state(torch.get_rng_state())

    def sample(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return actions, int [batch, len(sizes)], and their log-probabilities [batch]."""
        inputs = self.initial_input.expand(batch_size, -1)
        state = None
        columns = []
        log_probabilities = []
        for step, head in enumerate(self.heads):
            hidden_state, cell_state = self.cell(inputs, state)
            state = (hidden_state, cell_state)
            log_distribution = head(hidden_state).log_softmax(1)
            probabilities = log_distribution.detach().exp()
            column = torch.multinomial(probabilities, 1, generator=self._generator)
            columns.append(column)
            log_probabilities.append(log_distribution.gather(1, column))
            if step < len(self.embeddings):
                inputs = self.embeddings[step](column[:, 0])
        return torch.cat(columns, 1), torch.cat(log_probabilities, 1).sum(1)
