"""Writes configs.json: what transformers and sentence-transformers compute for small models whose configs differ.

Run it in this folder. Each model is written as files and loaded from them, as a user's would be.
"""

import json
import math
import tempfile
from itertools import islice
from pathlib import Path

import torch
import transformers as hf
from make_references import draws, rounded
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

Json = dict[str, object]
Shapes = dict[str, list[int]]

TOKENS = [[3, 9, 4, 11, 7, 2, 8, 5, 10, 6, 9, 3], [5, 2, 7]]
SIZES: Json = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "max_position_embeddings": 32}
BASES: dict[str, Json] = {
    "bert": {**SIZES, "num_hidden_layers": 1},
    "modernbert": {**SIZES, "num_hidden_layers": 2, "local_attention": 4, "pad_token_id": 0},
    "gemma2": {
        **SIZES,
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "sliding_window": 4,
        "query_pre_attn_scalar": 2,
    },
    "t5": {"vocab_size": 40, "d_model": 16, "d_ff": 8, "d_kv": 8, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0},
}
CLASSES = {
    "bert": hf.BertModel,
    "modernbert": hf.ModernBertForMaskedLM,
    "gemma2": hf.Gemma2ForCausalLM,
    "t5": hf.T5ForConditionalGeneration,
}
FLAN: Json = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
LINEAR: Json = {"rope_type": "linear", "factor": 4.0}


def modules(*kinds: str) -> list[Json]:
    return [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": "sentence_transformers.models." + kind}
        for i, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]


def pooled(pooling: Json, *kinds: str) -> Json:
    return {"modules.json": modules(*kinds), "1_Pooling/config.json": {"word_embedding_dimension": 16, **pooling}}


# Each is a model type, keys of config.json, other files, and tensors beside the model's own.
CASES: dict[str, tuple[str, Json, Json, Shapes]] = {
    "bert": ("bert", {}, {}, {}),
    "bert is_decoder": ("bert", {"is_decoder": True, "hidden_act": "relu", "layer_norm_eps": 0.1}, {}, {}),
    "bert cls pooling": ("bert", {}, pooled({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}), {}),
    "bert two poolings": ("bert", {}, pooled({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, "Normalize"), {}),
    "bert dense": (
        "bert",
        {},
        {
            **pooled({"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens"]}, "Dense"),
            "2_Dense/config.json": {
                "in_features": 48,
                "out_features": 6,
                "activation_function": "torch.nn.modules.activation.Tanh",
            },
        },
        {"2_Dense/linear.weight": [6, 48], "2_Dense/linear.bias": [6]},
    ),
    "modernbert rope_parameters": (
        "modernbert",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"full_attention": {"rope_theta": 30.0, **LINEAR}, "sliding_attention": {"rope_theta": 5.0}},
        },
        {},
        {},
    ),
    "modernbert rope_scaling": ("modernbert", {"global_rope_theta": 9.0, "local_rope_theta": 40.0, "rope_scaling": LINEAR}, {}, {}),
    "modernbert untied": (
        "modernbert",
        {"tie_word_embeddings": False, "decoder_bias": False, "classifier_activation": "silu", "hidden_activation": "relu"},
        {},
        {},
    ),
    "modernbert biases": ("modernbert", {k + "_bias": True for k in ("norm", "attention", "mlp", "classifier")}, {}, {}),
    "gemma rope_scaling": ("gemma2", {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}, {}, {}),
    "gemma dynamic": ("gemma2", {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "final_logit_softcapping": None}, {}, {}),
    "gemma yarn": (
        "gemma2",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 20.0, "factor": 2.0, "original_max_position_embeddings": 16}},
        {},
        {},
    ),
    "gemma untied": ("gemma2", {"tie_word_embeddings": False, "attention_bias": True, "hidden_activation": "silu"}, {}, {}),
    "t5": ("t5", {"eos_token_id": None}, {}, {}),
    "flan": ("t5", {**FLAN, "eos_token_id": None}, {}, {"lm_head.weight": [40, 16]}),
    "flan as transformers 5 saves it": (
        "t5",
        {**FLAN, "tie_word_embeddings": True, "scale_decoder_outputs": False, "dense_act_fn": "gelu_new", "is_gated_act": True},
        {},
        {"lm_head.weight": [40, 16]},
    ),
    "flan dense_act_fn": (
        "t5",
        {**FLAN, "dense_act_fn": "relu", "num_layers": 2, "num_decoder_layers": 1},
        {},
        {"lm_head.weight": [40, 16]},
    ),
    "flan generation_config": (
        "t5",
        FLAN,
        {"generation_config.json": {"decoder_start_token_id": 7, "eos_token_id": [39, 10]}},
        {"lm_head.weight": [40, 16]},
    ),
}


def write(folder: Path, files: Json, shapes: Shapes) -> None:
    """Draws the weights as smallModel.open in configs_test.go does: afresh for each folder, in the order of their names."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    for part in {Path(name).parent for name in shapes}:
        numbers, tensors = draws(), {}
        for name in sorted(name for name in shapes if Path(name).parent == part):
            tensors[Path(name).name] = torch.tensor(list(islice(numbers, math.prod(shapes[name])))).view(shapes[name])
        save_file(tensors, folder / part / "model.safetensors")


def compute(kind: str, folder: Path) -> Json:
    tokens = [torch.tensor([row]) for row in TOKENS]
    if kind == "bert":
        hf.BertTokenizer().save_pretrained(folder)
        whole = SentenceTransformer(str(folder)).eval()
        rows = torch.cat(
            [whole({"input_ids": row, "attention_mask": torch.ones_like(row)})["sentence_embedding"] for row in tokens]
        )
        return {"rows": rounded(rows if (folder / "modules.json").exists() else torch.nn.functional.normalize(rows))}
    model = CLASSES[kind].from_pretrained(folder, attn_implementation="eager")
    if kind == "t5":
        answer = model.generate(tokens[0], max_new_tokens=12)[0, 1:].tolist()
        ends = model.generation_config.eos_token_id
        return {"answer": [token for token in answer if token not in (ends if isinstance(ends, list) else [ends])]}
    return {"rows": rounded(model(tokens[0]).logits[0, -1:])}


def case(kind: str, keys: Json, files: Json, extra: Shapes) -> Json:
    config = {"model_type": kind, **BASES[kind], **keys}
    files = {"config.json": config, **files}
    model = CLASSES[kind](CLASSES[kind].config_class.from_dict(json.loads(json.dumps(config))))
    shapes = {name: list(weight.shape) for name, weight in model.named_parameters()} | extra
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), files, shapes)
        return {"files": files, "shapes": shapes, "tokens": TOKENS, **compute(kind, Path(folder))}


if __name__ == "__main__":
    with torch.no_grad():
        lines = [f"{json.dumps(name)}:{json.dumps(case(*each), separators=(',', ':'))}" for name, each in CASES.items()]
    Path("configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
