"""Loading models and tokenizers by name or folder, without running any code that comes with them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError

from canter.errors import InputError, one_line, require

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, which would tear a run's display."""
    logging = require("transformers.utils.logging", "llm")
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _load(kind: str, what: str, name: str, **options: object) -> Any:
    folder = Path(name)
    if folder.exists() or folder.is_absolute() or name.startswith("."):
        if not folder.is_dir():
            raise InputError(f"Cannot load the {what} {name!r}: there is no such folder.")
        if not any(folder.glob("*config.json")):
            hint = f" Did you mean {str(folder / 'model')!r}?" if (folder / "model").is_dir() else ""
            raise InputError(f"{name} holds no model: it has no config.json.{hint}")
    loader = getattr(require("transformers", "llm"), kind)
    try:
        with quietly():
            return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load the {what} {name!r}: {one_line(error)[:400]}") from error


def load_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    return _load("AutoTokenizer", "tokenizer of", name)


def load_model(name: str) -> "PreTrainedModel":
    """In float32, whatever it was saved in: a small update is lost in rounding a bfloat16 weight."""
    # A config may name an attention kernel to fetch from the hub, which None overrides.
    options = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": None}
    model, found = _load("AutoModelForCausalLM", "model", name, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        raise InputError(f"The model {name!r} is no whole causal language model: it has no weights for {missing[0]}.")
    return model


def load_outline(name: str) -> "PreTrainedModel | None":
    """The model's layers and their shapes, without memory for any weight. None if it has no config of its own."""
    try:
        config = _load("AutoConfig", "model", name, attn_implementation=None)
        with torch.device("meta"):
            return require("transformers", "llm").AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:  # `load_model` follows an adapter to its base model, or says what is wrong.
        return None


def save_model(model: "PreTrainedModel", folder: Path) -> None:
    """With its generation config as it came. Transformers loads some that it then refuses to save."""
    own = model.generation_config
    model.generation_config = type(own)()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    own.to_json_file(folder / "generation_config.json")
