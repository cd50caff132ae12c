"""Models on the Hugging Face hub."""

from pathlib import Path

from megarun.text.files import TOKENIZER_FILES
from megarun.text.hub import download_from_hub


def download_model(repository: str) -> Path:
    wanted = ["config.json", "generation_config.json", "model*.safetensors*", *TOKENIZER_FILES]
    folder = download_from_hub(repository, wanted)
    if any(folder.glob("model*.safetensors")):
        return folder
    return download_from_hub(repository, ["pytorch_model*.bin*"])
