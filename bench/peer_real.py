"""The models of real_models.go in PyTorch. Every real model is timed here by the wall clock as real.go times them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as f

from peer_attention import Attend, fastest_attention, flex, sdpa
from peer_compile import Recording, compiled, configure, first_seconds, on_card, storage_type, synchronize
from peer_job import Findings, Job, Prepared, seconds_of
from peer_models import rms_norm
from peer_operands import Operands
from peer_recurrent import lstm
from peer_step import CHECKED_STEPS, Model, Pair, note_losses, note_samples, training_step
from peer_vision import mnist, resnet

RIVALS = 16  # how many of the largest logits a decoded token is looked for among
WARMUPS, FEWEST = 2, 3
ROPE_BASE = 500000


def layer_norm(x: Tensor, weights: Pair, epsilon: float) -> Tensor:
    return f.layer_norm(x, x.shape[-1:], *weights, epsilon)


def by_head(qkv: Tensor, heads: int) -> list[Tensor]:
    return [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in qkv.chunk(3, -1)]


def self_attend(x: Tensor, qkv: Pair, out: Pair, heads: int, attend: Attend) -> Tensor:
    return f.linear(attend(*by_head(f.linear(x, *qkv), heads)).transpose(1, 2).flatten(2), *out)


def fastest_self_attention(job: Job, ways: dict[str, Attend]) -> tuple[str, Attend]:
    s = job.size
    shape = s["batch"], s["length"], 3 * s["width"]
    return fastest_attention(job, ways, lambda: by_head(torch.randn(shape, device=job.device, dtype=storage_type(job)), s["heads"]))


def text(n: Operands, s: dict[str, int]) -> tuple[Tensor, Tensor, Tensor]:
    """The table of tokens, their ids, and the table of positions."""
    table = n.embedding(s["vocabulary"], s["width"])
    ids = n.ints(n.tokens(0, s["batch"] * s["length"], s["vocabulary"])).view(s["batch"], -1)
    positions = n.embedding(s["positions"], s["width"])
    n.ints(torch.arange(s["length"]))  # a slice of the table does without them
    return table, ids, positions


def gpt2(job: Job) -> Model:
    s, n = job.size, Operands(job.device, torch.float32)
    width, length = s["width"], s["length"]
    way, attend = fastest_self_attention(job, sdpa(causal=True) | {"flex": flex(job, lambda b, h, q, k: k <= q, None, length)})
    with on_card(job):
        table, ids, positions = text(n, s)
        layers = [
            (
                n.norm(width),
                n.dense(width, 3 * width),
                n.dense(width, width),
                n.norm(width),
                n.dense(width, 4 * width),
                n.dense(4 * width, width),
            )
            for _ in range(s["layers"])
        ]
        last_norm, labels = n.norm(width), n.tokens(1, ids.numel(), s["vocabulary"])

    def loss() -> Tensor:
        x = f.embedding(ids, table) + positions[:length]
        for norm1, qkv, out, norm2, up, down in layers:
            x = x + self_attend(layer_norm(x, norm1, 1e-5), qkv, out, s["heads"], attend)
            x = x + f.linear(f.gelu(f.linear(layer_norm(x, norm2, 1e-5), *up), approximate="tanh"), *down)
        return f.cross_entropy(f.linear(layer_norm(x, last_norm, 1e-5), table).flatten(0, 1), labels)

    return Model(training_step(job, compiled(job, loss), n.learned), note_losses, way)


def bert(job: Job) -> Model:
    s, n = job.size, Operands(job.device, storage_type(job))
    width, length, place = s["width"], s["length"], torch.arange(s["length"], device=job.device)
    with on_card(job):
        table, ids, positions = text(n, s)
        type_table, types = n.embedding(2, width), n.ints(2 * place // length).repeat(s["batch"], 1)
        lengths = n.ints(length - n.tokens(1, s["batch"], length // 4 + 1))
        first_norm = n.norm(width)
        layers = [
            (
                n.dense(width, 3 * width),
                n.dense(width, width),
                n.norm(width),
                n.dense(width, 4 * width),
                n.dense(4 * width, width),
                n.norm(width),
            )
            for _ in range(s["layers"])
        ]
        mask = torch.where(place < lengths.view(-1, 1, 1, 1), 0, -torch.inf).to(n.dtype)
    way, attend = fastest_self_attention(
        job, sdpa(mask) | {"flex": flex(job, lambda b, h, q, k: k < lengths[b], s["batch"], length)}
    )

    def states() -> Tensor:
        x = layer_norm(f.embedding(ids, table) + positions[:length] + f.embedding(types, type_table), first_norm, 1e-12)
        for qkv, out, norm1, up, down, norm2 in layers:
            x = layer_norm(x + self_attend(x, qkv, out, s["heads"], attend), norm1, 1e-12)
            x = layer_norm(x + f.linear(f.gelu(f.linear(x, *up)), *down), norm2, 1e-12)
        return x

    return Model(compiled(job, states), note_samples, way)


def packed(attend: Attend) -> Attend:
    """Makes the heads that share keys into queries of one head, which is exact for one position."""
    return lambda q, k, v: attend(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v).reshape(q.shape)


def likeliest(logits: Tensor) -> Tensor:
    """Each row's argmax, as the amax of keys that order as the logits do: Inductor spreads only an amax over the card."""
    bits = logits.float().view(torch.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() * (1 << 32) - torch.arange(logits.shape[-1], device=logits.device)
    return -keys.amax(-1) & 0x7FFFFFFF


def llama(job: Job) -> Model:
    """Attention is given the number of keys as a constant, so that it needs no mask and reads no unused part of the cache."""
    s, n = job.size, Operands(job.device, storage_type(job))
    batch, width, dim, keys = s["batch"], s["width"], s["dim"], s["position"] + 1
    heads, kv_heads = s["heads"], s["kv_heads"]

    def new_cache() -> Tensor:
        """The heads of keys and then those of values, so that one kernel writes both."""
        return torch.cat([n.random(0, 1, batch, s["positions"], kv_heads, dim).transpose(1, 2) for _ in range(2)], 1).contiguous()

    with on_card(job):
        table, first_ids = n.embedding(s["vocabulary"], width), n.ints(n.tokens(1, batch, s["vocabulary"]))
        ids, position = first_ids.clone(), n.ints(torch.tensor([s["position"]]))
        layers = [
            (
                n.gain(width),
                n.weights(width, (heads + 2 * kv_heads) * dim),
                new_cache(),
                n.weights(heads * dim, width),
                n.gain(width),
                n.weights(width, 2 * s["ffn"]),
                n.weights(s["ffn"], width),
            )
            for _ in range(s["layers"])
        ]
        last_gain = n.gain(width)
        angles = torch.arange(s["positions"]).double()[:, None] * ROPE_BASE ** (-torch.arange(0, dim, 2).double() / dim)
        is_key = torch.arange(2 * kv_heads, device=job.device).view(-1, 1, 1) < kv_heads
        cosines, sines = (x.to(job.device, torch.float32) for x in (angles.cos(), angles.sin()))
    ways = sdpa() | {f"{way} packed": packed(attend) for way, attend in sdpa().items()} | {"flex": flex(job)}
    query = torch.randn(batch, heads, 1, dim, device=job.device, dtype=n.dtype)
    way, attend = fastest_attention(job, ways, lambda: [query, *layers[0][2][:, :, :keys].chunk(2, 1)])
    on_host = torch.empty(batch, dtype=torch.long, pin_memory=job.device == "cuda")

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = x.float().chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    def decode() -> Tensor:
        """Leaves the next tokens in ids, and returns the logits."""
        x, angle = f.embedding(ids, table), (cosines[position], sines[position])
        for gain1, qkv, cache, out, gain2, up, down in layers:
            q, kv = f.linear(rms_norm(x, gain1), qkv).unflatten(-1, (-1, 1, dim)).split([heads, 2 * kv_heads], 1)
            cache[:, :, position] = torch.where(is_key, rotate(kv, *angle), kv)
            x = x + f.linear(attend(rotate(q, *angle), *cache[:, :, :keys].chunk(2, 1)).flatten(1), out)
            h = rms_norm(x, gain2)
            # With one row the matmuls become reductions, and two of equal size fuse with their gate.
            gate, value = (f.linear(h, w) for w in up.chunk(2)) if batch == 1 else f.linear(h, up).chunk(2, -1)
            x = x + f.linear(f.silu(gate) * value, down)
        logits = f.linear(rms_norm(x, last_gain), table)
        ids.copy_(likeliest(logits))
        return logits

    function = compiled(job, decode, decodes=True)

    def step() -> Tensor:
        y = function()
        on_host.copy_(ids, non_blocking=True)
        return y

    def check(findings: Findings, _earlier: list[Tensor], replay: Callable[[], Tensor]) -> None:
        for i in range(CHECKED_STEPS):
            ids.copy_((first_ids + i) % s["vocabulary"])
            logits = replay().float()
            values, tokens = logits.topk(RIVALS)
            if not torch.equal(logits.gather(1, ids[:, None]), values[:, :1]):
                raise ValueError("a decoded token is not the likeliest")
            findings.shortfalls += [
                dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), (1 - values / values[:, :1]).tolist(), strict=True)
            ]

    return Model(step, check, way, waits=True)


MODELS = {"gpt2": gpt2, "bert": bert, "llama": llama, "resnet": resnet, "mnist": mnist, "lstm": lstm}


def wall_seconds(job: Job, step: Callable[[], Tensor], waits: bool) -> float:
    """The mean time of steps that run back to back for the budget."""

    def run(steps: int) -> None:
        for _ in range(steps):
            step()
            if waits and job.device == "cuda":
                torch.cuda.current_stream().synchronize()
        synchronize()

    steps = max(int(job.budget_s * WARMUPS / seconds_of(lambda: run(WARMUPS))), FEWEST)
    return seconds_of(lambda: run(steps)) / steps


def prepare(job: Job) -> Prepared:
    configure(job)
    model, earlier = MODELS[job.family](job), list[Tensor]()
    findings, replay = Findings(first_seconds(lambda: earlier.append(model.step())), attention=model.attention), model.step
    if not job.train:
        earlier.clear()  # a large result would count as the peer's memory
    with on_card(job):
        if job.device == "cuda":
            recording = Recording(model.step)
            findings.peak_bytes, replay = recording.peak_bytes, recording.replay
        model.check(findings, earlier, replay)
    if job.device == "cuda":
        findings.reserved_bytes = torch.cuda.memory_reserved()
    return Prepared(findings, lambda: wall_seconds(job, replay, model.waits))
