import json
import os
import socket
import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import banditlib as bl
from banditlib.audit import encoders, pretrained

TOPICS = {
    "food": ["bake the bread", "boil the soup", "fry the onions", "season the stew", "slice the cheese"],
    "sport": ["score the goal", "win the match", "train the team", "kick the ball", "lose the final"],
}
FRAMES = ["I will {}", "Did they {}?", "We could not {}", "Please {} today", "How do you {}?", "Never {}"]
ERROR_ROWS = [3, 41]


def make_sentences():
    rows = [(frame.format(part), topic) for topic in TOPICS for part, frame in product(TOPICS[topic], FRAMES)]
    frame = pd.DataFrame(rows, columns=["text", "label"])
    frame.loc[ERROR_ROWS, "label"] = ["sport", "food"]
    return frame.assign(noise=np.random.default_rng(0).normal(size=len(frame)))


@pytest.fixture
def images(tmp_path):
    """Stripes and plain grain. The first image is mislabeled."""
    rng = np.random.default_rng(0)
    for number in range(36):
        striped = number % 2
        (directory := tmp_path / "images" / ("plain", "striped")[striped ^ (number == 0)]).mkdir(
            0o755, True, True
        )
        pixels = rng.integers(60, 90, (48, 60, 3)) + 160 * striped * (np.arange(48)[:, None, None] // 4 % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{number}.png")
    return bl.load_dataset(tmp_path / "images")


@pytest.mark.parametrize("encoder", [None, "none"])
def test_text_is_read_beside_other_columns(encoder):
    with torch.no_grad():
        audit = bl.Audit(make_sentences(), encoder=encoder)
        assert sorted(audit.run().ranking[:2]) == ERROR_ROWS
    new = pd.DataFrame({"text": ["They boil the stew", "They win the final"], "noise": 0.0})
    assert audit.predict(new).tolist() == ["food", "sport"]


@pytest.mark.parametrize("encoder", [None, "none"])
def test_a_mislabeled_image_is_found(images, encoder):
    assert images.ids[bl.Audit(images, encoder=encoder).run().ranking[0]] == "striped/0.png"


def test_nothing_is_encoded_twice(monkeypatch, tmp_path):
    monkeypatch.setenv("BANDITLIB_CACHE", str(tmp_path))
    frame, real, counts = make_sentences(), pretrained.encode_texts, []
    monkeypatch.setattr(
        pretrained, "encode_texts", lambda *given: counts.append(len(given[2])) or real(*given)
    )
    first = bl.Audit(frame[:50]).run().vectors
    again = bl.Audit(pd.concat([frame, frame[-5:]])[::-1]).run().vectors
    bl.Audit(frame).run()
    assert counts == [50, 10] and np.array_equal(again[::-1][:50], first)


def test_batches_give_each_text_the_vector_that_the_model_gives_it_alone():
    directory, texts = (
        encoders.fetch_encoder(encoders.ENGLISH_ENCODER),
        ["Short.", "", "A longer text, " * 200, "Middling words"],
    )
    model, tokenizer = (
        k.from_pretrained(directory) for k in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    for rows, vectors in pretrained.encode_texts(directory, texts, np.arange(4)):
        for row, vector in zip(rows, vectors, strict=True):
            tokens = tokenizer(texts[row], truncation=True, max_length=256, return_tensors="pt")
            alone = model(**tokens).last_hidden_state[0].mean(0)
            assert torch.cosine_similarity(alone, torch.from_numpy(vector), 0) > 0.999


def copy_english_encoder(directory):
    for path in encoders.fetch_encoder(encoders.ENGLISH_ENCODER).glob("*.*"):
        (directory / path.name).symlink_to(path)


def test_an_encoders_own_pooling_and_token_limit_apply(tmp_path):
    copy_english_encoder(tmp_path)
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    (tmp_path / "1_Pooling").mkdir()
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    ((_, vectors),) = pretrained.encode_texts(tmp_path, ["one two three four five six"], np.arange(1))
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)("one two three", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(tmp_path)(**tokens).last_hidden_state[0, 0]
    assert torch.cosine_similarity(expected, torch.from_numpy(vectors[0]), 0) > 0.999


def test_a_saved_clip_model_reads_images_and_text_with_its_projections(tmp_path, images):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = transformers.CLIPTokenizer()
    text_config = sizes | {"vocab_size": 10, "bos_token_id": 0, "eos_token_id": 2}
    vision_config = sizes | {"image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(directory := tmp_path / "clip")
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.CLIPProcessor(image_processor, tokenizer).save_pretrained(directory)
    for data in (images, bl.load_dataset(make_sentences())):
        (encode,) = encoders.choose_encoders(data, str(directory), progress=False).values()
        assert encode(data).shape == (len(data), 8)


def test_a_timm_model_is_rejected_before_its_weights_are_downloaded(monkeypatch, images):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("downloaded the weights"))
    with pytest.raises(bl.InputError, match="not a transformers model"):
        bl.Audit(images, encoder="timm/resnet18.a1_in1k").run()


def test_other_languages_get_the_multilingual_encoder():
    assert (
        encoders.choose_text_encoder(["Where is my card?", "The train was late."]) == encoders.ENGLISH_ENCODER
    )
    for texts in (
        ["Waar is mijn kaart?"],
        ["Was will er also?"],
        ["カードはどこ"],
        ["Where is my card?", "¿Dónde?"],
    ):
        assert encoders.choose_text_encoder(texts) == encoders.MULTILINGUAL_ENCODER


def test_a_directory_serves_if_it_has_safetensors_and_suits_the_data(tmp_path, images):
    (tmp_path / "pytorch_model.bin").write_bytes(b"never unpickled")
    with pytest.raises(bl.InputError, match="no other weights are loaded"):
        bl.Audit(make_sentences(), encoder=tmp_path).run()
    directory = encoders.fetch_encoder(encoders.ENGLISH_ENCODER)
    assert bl.Audit(make_sentences(), encoder=directory).run().can_judge
    with pytest.raises(bl.InputError, match="cannot read images"):
        bl.Audit(images, encoder=directory).run()


def run_download(home, **settings):
    """The hub's client reads its settings on import, so this takes a process."""
    line = [sys.executable, "-c", "from banditlib.audit.encoders import *; fetch_encoder(ENGLISH_ENCODER)"]
    settings = os.environ | {"HF_HUB_CACHE": str(home), **settings}
    return subprocess.run(line, env=settings, capture_output=True, text=True, check=False)


def test_a_download_is_announced_and_needed_only_once(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        stderr = run_download(tmp_path, **offline).stderr
        assert "--encoder none" in stderr.splitlines()[-1] and "Retrying" not in stderr
        assert "all-MiniLM-L6-v2 (91 MB)" in run_download(tmp_path).stderr
        again = run_download(tmp_path, **offline)
    assert (again.returncode, again.stderr) == (0, "") and not list(tmp_path.rglob("*.bin"))
