"""The description of a model, held against the files that Hugging Face's transformers saves."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from raydlio.config.models.architectures import ARCHITECTURES
from raydlio.config.models.quantization import served_weights
from raydlio.config.models.settings import ModelSettings
from raydlio.errors import RaydlioError
from tests.support.dataset_libraries import run_with_libraries

SMALL = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "vocab_size": 200,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
DEEPSEEK = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1}
LATENT = {
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 12,
    "num_key_value_heads": 4,
}
OWN_KEYS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ministral": {"head_dim": 16},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 40},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v2": DEEPSEEK | LATENT | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK | LATENT | {"q_lora_rank": 28},
    "glm4_moe": DEEPSEEK | {"use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {"num_local_experts": 4},
}
SAVE = """
import json, sys, torch
from transformers import AutoConfig, AutoModelForCausalLM
for kind, keys in json.loads(sys.argv[2]).items():
    config = AutoConfig.for_model(kind, pad_token_id=0, bos_token_id=1, eos_token_id=2, **keys)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).half()
    model.save_pretrained(f"{sys.argv[1]}/{kind}")
"""


def described(model, **flags):
    return ModelSettings(**flags).described(model)


def config_at(folder, **keys):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama"} | SMALL | keys, indent=1)
    )
    return folder


def test_every_architecture_has_the_tensors_that_transformers_saves(tmp_path):
    kinds = ARCHITECTURES.keys() - {"kimi_k2"}  # DeepSeek's, under a name that transformers lacks.
    run_with_libraries(SAVE, tmp_path, json.dumps({k: SMALL | OWN_KEYS.get(k, {}) for k in kinds}))
    for kind in kinds:
        model = described(tmp_path / kind)
        with safe_open(tmp_path / kind / "model.safetensors", "numpy") as file:
            real = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        assert {weight.name: weight.shape for weight in model.weights()} == real, kind
        assert model.dtype == "F16"
        # Published configs are older, and leave the kinds of the layers to the library.
        config = json.loads((path := tmp_path / kind / "config.json").read_text())
        if layers := config.pop("layer_types", None):
            path.write_text(json.dumps(config))
            slides = [each == "sliding_attention" for each in layers]
            assert [bool(window) for window in described(path).windows] == slides, kind


@pytest.mark.parametrize(
    ("name", "parameters", "token_bytes"),
    [
        ("llama3-8b", 8_030_261_248, 131_072),
        ("llama3-70b", 70_553_706_496, 327_680),
        ("LLAMA_405B", 405_853_388_800, 516_096),
        ("llama2-7b", 6_738_415_616, 524_288),
        ("mistral-7b", 7_248_023_552, 131_072),
        ("qwen3-32b", 32_762_123_264, 262_144),
        ("deepseek-v3", 671_026_419_200, 70_272),
        ("gpt-oss-20b", 20_914_757_184, 49_152),
        ("gpt-oss-120b", 116_829_156_672, 73_728),
    ],
)
def test_presets_are_the_published_models(name, parameters, token_bytes):
    model = described(name)
    assert model.parameters == parameters
    assert model.layers * model.kv_values() * model.kv_item_bytes == token_bytes


def test_gpt_oss_is_served_in_the_published_number_of_tensors_and_bytes():
    model = described("gpt-oss-20b")
    weights = list(served_weights(model))
    assert (len(weights), sum(each.size_bytes for each in weights)) == (459, 13_761_264_768)
    assert round(model.active_parameters / 1e9, 1) == 3.6 and model.windows[:3] == (128, None, 128)


def test_tensor_parallelism_divides_heads_down_to_one_and_never_a_latent_vector():
    assert [described("llama3-70b").kv_values(t) for t in (1, 8, 16)] == [2048, 256, 256]
    assert described("deepseek-v3").kv_values(8) == 576


@given(st.integers(0, 300), st.integers(0, 300))
def test_prefill_counts_each_pair_of_tokens_inside_the_window(cached, more):
    model, positions = described("gpt-oss-20b", layers=2), range(cached + 1, cached + more + 1)
    pairs = sum(at + min(at, 128) for at in positions)
    flops = 2 * model.active_parameters * more + 4 * 64 * 64 * pairs
    assert model.prefill_flops(cached + more, cached) == flops


def test_an_unknown_architecture_is_named_with_flags_that_then_work(tmp_path):
    (path := tmp_path / "odd.json").write_text(
        json.dumps({"model_type": "odd", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 9})
    )
    with pytest.raises(RaydlioError, match="does not know the architecture 'odd'") as refusal:
        described(path)
    words = shlex.split(refusal.value.hint.partition("add ")[2].partition(".")[0])
    flags = {k[2:].replace("-", "_"): v for k, v in zip(words[::2], words[1::2], strict=True)}
    assert flags == {
        "layers": "2",
        "hidden_size": "64",
        "heads": "4",
        "ffn_size": "N",
        "vocab_size": "9",
    }
    model = described(path, **flags | {"ffn_size": 100})
    assert (model.name, model.parameters) == ("odd", 2 * (4 * 64 * 64 + 3 * 6400 + 128) + 19 * 64)


def test_a_config_as_people_save_it_gives_the_same_model(tmp_path):
    clean = described(config_at(tmp_path / "m"))
    path = tmp_path / "m/config.json"
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert described(path) == described(f"{tmp_path}/m/") == clean


def test_the_name_is_the_folders_also_in_hugging_faces_cache(tmp_path):
    assert described(config_at(tmp_path / "my model;2")).name == "my-model-2"
    assert described(config_at(tmp_path / "models--org--A-7B/snapshots/0f")).name == "A-7B"


def test_a_model_that_takes_images_is_sized_by_its_language_model(tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560}
    text |= {"intermediate_size": 10_240, "sliding_window": 1024}
    model = described(config_at(tmp_path, model_type="gemma3", text_config=text))
    assert model.parameters == 3_880_263_168 and model.is_text_part
    assert model.windows[4:7] == (1024, None, 1024)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**9}, "from 1 to 512"),
        ({"vocab_size": "many"}, "vocab_size must be a whole number"),
        ({"num_key_value_heads": 8}, "4 heads cannot have 8"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, "num_experts_per_tok must be"),
        ({"torch_dtype": "int3"}, "data type 'int3'"),
        ({"layer_types": ["mamba"]}, "no layers of the type 'mamba'"),
        ({"model_type": None}, "has no model_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
    ],
)
def test_a_config_that_cannot_be_sized_is_refused_with_the_cause(tmp_path, keys, said):
    with pytest.raises(RaydlioError, match=said):
        list(served_weights(described(config_at(tmp_path, **keys))))


@given(
    st.sampled_from(
        [*SMALL, "layer_types", "sliding_window", "text_config", "model_type", "dtype"]
    ),
    st.sampled_from([None, 0, -1, 1.5, True, "x", [], [[]], {}, {"a": 1}, 10**30]),
)
def test_no_value_is_a_crash(tmp_path_factory, key, value):
    folder = config_at(tmp_path_factory.getbasetemp() / "any", **{key: value})
    try:
        assert described(folder).parameters > 0
    except RaydlioError as error:
        assert error.hint
