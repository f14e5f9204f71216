"""Models in which the tokens of an image see each other, in all layers or in some."""

import pytest
import torch
import transformers
from engines import NEW_TOKENS, SMALL, engine, log_probabilities, rename_weights, saved
from families import TWO_HEAD_DIMS, WINDOWS
from PIL import Image
from python_only_platform import CALLS
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm import SamplingParams

MARKS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "audio_token": "<audio>",
}
WORDS = ["<pad>", "<bos>", "<eos>", *MARKS.values(), "<|video|>", "\n", "\n\n", "\n\n\n", "\n" * 4]
WORDS += [f"w{index}" for index in range(SMALL["vocab_size"] - len(WORDS))]
BOI, EOI, IMAGE, VIDEO = 3, 4, 5, 9
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
    "initializer_range": 0.1,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, extra_special_tokens=MARKS, **special
    )


def gemma_3():
    config = transformers.Gemma3Config(
        text_config=SMALL | WINDOWS,
        vision_config=VISION | {"image_size": 16},
        mm_tokens_per_image=16,
        boi_token_index=BOI,
        eoi_token_index=EOI,
        image_token_index=IMAGE,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer(), image_seq_length=16)
    return config, processor, MARKS["boi_token"]


def gemma_4():
    sizes = {"patch_size": 4, "pooling_kernel_size": 3}
    heads = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
    # A full layer comes first too, since what the last layer gives an image changes no answer.
    layers = {"num_hidden_layers": 3, "layer_types": ["full_attention", *WINDOWS["layer_types"]]}
    config = transformers.Gemma4Config(
        text_config=SMALL | TWO_HEAD_DIMS | layers | {"use_bidirectional_attention": "vision"},
        vision_config=VISION | sizes | heads | {"default_output_length": 70},
        boi_token_id=BOI,
        eoi_token_id=EOI,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**sizes, max_soft_tokens=70),
        tokenizer(),
        transformers.Gemma4VideoProcessor(**sizes),
        image_seq_length=70,
    )
    return config, processor, MARKS["image_token"]


@pytest.mark.parametrize(("family", "layers_with_spans"), [(gemma_3, 2), (gemma_4, 1)])
def test_an_image_in_a_prompt(tmp_path, family, layers_with_spans):
    config, processor, mark = family()
    model = saved(tmp_path, config, transformers.AutoModelForImageTextToText)
    processor.save_pretrained(tmp_path)
    if family is gemma_3:
        rename_weights(tmp_path, "vision_tower", "vision_tower.vision_model")
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
    image, text = Image.fromarray(pixels.numpy()), f"w1 w2 w3 {mark} w4 w5"
    options = {
        "skip_tokenizer_init": False,
        "max_num_batched_tokens": 128,
        "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0},
    }
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    with engine(tmp_path, **options) as llm:
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        (result,) = llm.generate(prompt, sampling, use_tqdm=False)

    inputs = processor(images=[image], text=[text], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
    eager = model.generate(
        **inputs,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    wanted = torch.cat(eager.logits).log_softmax(-1).amax(-1)
    torch.testing.assert_close(log_probabilities(result), wanted, atol=1e-3, rtol=0)
    assert len(CALLS) == NEW_TOKENS * config.text_config.num_hidden_layers
    assert sum(call.get("key_ranges") is not None for call in CALLS) == layers_with_spans
