"""Running a pretrained model over images or texts. Only safetensors weights load, and no remote code."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from banditlib.devices import has_bfloat16
from banditlib.errors import InputError

MAX_TOKENS = 512  # for a model that states no limit of its own, or a larger one
POOLING_MODES = ("mean", "cls", "max", "lasttoken")
Batches = Iterator[tuple[np.ndarray, np.ndarray]]  # row indices, and their vectors


def _load_pretrained(auto_class: Any, directory: Path, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(directory, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"the encoder in {directory} cannot be loaded ({cause}); choose another") from error


def _load_model(directory: Path) -> Any:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    device = device or torch.device("cpu")
    model = _load_pretrained(transformers.AutoModel, directory, use_safetensors=True)
    return model.to(device, torch.bfloat16 if has_bfloat16(device) else torch.float32).eval()


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _read_pooling_mode(directory: Path) -> str:
    """Return the pooling that a sentence-transformers model was trained with; "mean" for other models."""
    config = _read_json(directory / "1_Pooling/config.json")
    enabled = [key.split("_")[2] for key, value in config.items() if "pooling_mode_" in key and value]
    mode = config.get("pooling_mode") or "+".join(enabled) or "mean"
    if mode not in POOLING_MODES:
        raise InputError(f"the encoder in {directory} has pooling mode {mode!r}, not one of {POOLING_MODES}")
    return mode


def _pool_tokens(states: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    """Reduce `states` [n, tokens, d] over the tokens in `mask` [n, tokens], which is padded on the right."""
    lengths = mask.sum(1).clamp(min=1)
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[torch.arange(len(states)), lengths - 1]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -1e4).amax(1)
    return (states * mask[..., None]).sum(1) / lengths[:, None]


def encode_images(directory: Path, images: Any, rows: np.ndarray) -> Batches:
    """Yield batches of `rows` with their vectors. Images are resized to a square without cropping."""
    model, processor = _load_model(directory), _load_pretrained(transformers.AutoImageProcessor, directory)
    size = dict(getattr(processor, "crop_size", None) or processor.size)
    side = size.get("height") or size["shortest_edge"]
    mean, deviation = torch.tensor([processor.image_mean, processor.image_std], device=model.device) * 255
    has_class_token = any("cls_token" in name for name in model.state_dict())

    def read_pixels(row: int) -> np.ndarray:
        image = images.open(row, side)
        return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3))

    @torch.inference_mode()
    def embed_pixels(pixels: torch.Tensor) -> torch.Tensor:
        if hasattr(model, "get_image_features"):  # a dual encoder such as CLIP has its own pooling
            return model.get_image_features(pixel_values=pixels).pooler_output.float()
        states = model(pixel_values=pixels).last_hidden_state.float()
        tokens = states.flatten(2).mT if states.ndim == 4 else states
        return tokens[:, 0] if has_class_token else tokens.mean(1)

    with ThreadPoolExecutor() as pool:
        batch_size = 8 if model.device.type == "cpu" else 128
        for batch in np.split(rows, range(batch_size, len(rows), batch_size)):
            pixels = torch.from_numpy(np.stack(list(pool.map(read_pixels, batch.tolist())))).to(model.device)
            pixels = ((pixels - mean) / deviation).permute(0, 3, 1, 2).to(model.dtype)
            yield batch, embed_pixels(pixels).cpu().numpy()


def encode_texts(directory: Path, texts: Any, rows: np.ndarray) -> Batches:
    """Yield batches of `rows` with their vectors, using the model's own pooling and token limit.

    Texts of similar length share a batch, which minimises padding.
    """
    model, tokenizer = _load_model(directory), _load_pretrained(transformers.AutoTokenizer, directory)
    is_dual_encoder, pooling_mode = hasattr(model, "get_text_features"), _read_pooling_mode(directory)
    token_limit = min(
        _read_json(directory / "sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS,
        getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS,
        tokenizer.model_max_length,
    )
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    batch_tokens = max(2048 if model.device.type == "cpu" else 32768, token_limit)

    @torch.inference_mode()
    def embed_tokens(ids: torch.Tensor) -> torch.Tensor:
        mask = ids >= 0
        inputs = {"input_ids": ids.where(mask, tokenizer.pad_token_id or 0), "attention_mask": mask}
        if is_dual_encoder:
            return model.get_text_features(**inputs).pooler_output.float()
        return _pool_tokens(model(**inputs).last_hidden_state.float(), mask, pooling_mode)

    for chunk in np.split(rows, range(10_000, len(rows), 10_000)):
        prefixes = [texts[row][: 16 * token_limit] for row in chunk.tolist()]  # the rest would be truncated
        tokens = tokenizer(prefixes, truncation=True, max_length=token_limit).input_ids
        pending = np.argsort([-len(ids) for ids in tokens], kind="stable")
        while len(pending):
            # SigLIP pools the last position, so a dual encoder's batches all have the full length.
            length = token_limit if is_dual_encoder else max(len(tokens[pending[0]]), 1)
            batch, pending = np.split(pending, [batch_tokens // length])
            padded = [tokens[index] + [-1] * (length - len(tokens[index])) for index in batch]
            yield chunk[batch], embed_tokens(torch.tensor(padded, device=model.device)).cpu().numpy()
