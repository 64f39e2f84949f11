"""The model of real_recurrent.go in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as f

from peer_compile import compiled, on_card
from peer_job import Job
from peer_operands import Operands
from peer_step import Model, note_losses, training_step


def lstm(job: Job) -> Model:
    """The layers are one call of cuDNN, which torch.compile does not trace. What comes before and after them is compiled."""
    s, n = job.size, Operands(job.device, torch.float32)
    batch, width, length, vocabulary = s["batch"], s["width"], s["length"], s["vocabulary"]
    with on_card(job), torch.no_grad():
        table, layers, starts = n.random(0, 1, vocabulary, width), torch.nn.LSTM(width, width, s["layers"], device=job.device), []
        for i in range(s["layers"]):
            layers.get_parameter(f"weight_ih_l{i}").copy_(n.weights(width, 4 * width))
            layers.get_parameter(f"weight_hh_l{i}").copy_(n.weights(width, 4 * width))
            layers.get_parameter(f"bias_ih_l{i}").copy_(n.bias(4 * width))
            layers.get_parameter(f"bias_hh_l{i}").zero_().requires_grad_(False)  # the model has one bias a layer
            starts.append([n.random(0, 0.1, batch, width) for _ in range(2)])
        state, cell = (torch.stack(x) for x in zip(*starts, strict=True))
        ids = torch.stack([n.ints(n.tokens(t * batch, batch, vocabulary)) for t in range(length)])
        decoder, labels = n.dense(width, vocabulary), n.tokens(1, length * batch, vocabulary)

    def cross_entropy(x: Tensor) -> Tensor:
        return f.cross_entropy(f.linear(x.flatten(0, 1), *decoder), labels)

    embed, score = compiled(job, lambda: f.embedding(ids, table)), compiled(job, cross_entropy)
    weights = [table, *(w for w in layers.parameters() if w.requires_grad), *decoder]
    return Model(training_step(job, lambda: score(layers(embed(), (state, cell))[0]), weights), note_losses)
