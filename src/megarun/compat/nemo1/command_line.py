"""The command line and config files of megatron_gpt_eval.py, read by Hydra."""

import logging
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from megarun.compat.shared.scripts import new_parser
from megarun.errors import OptionError, summarize

logger = logging.getLogger(__name__)

_DEFAULTS = Path(__file__).parent / "conf" / "megatron_gpt_inference.yaml"
_ADDITION = re.compile(r"\+([\w.]+)=")
_ABSENT = object()


def read_command_line(description: str | None) -> dict[str, Any]:
    """Resolved, and with the default for each key that the user's own file lacks."""
    parser = new_parser("megatron_gpt_eval", description)
    parser.epilog = "--cfg job shows the keys and their values."
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="in Hydra's syntax")
    add("--config-path", "-cp", "--config-dir", "-cd", help="the folder of the config file")
    add("--config-name", "-cn", default=_DEFAULTS.name, help="(default: %(default)s)")
    add("--cfg", "-c", choices=["job"], help="print the config, and exit")
    args = parser.parse_intermixed_args()
    config = _compose(_find_file(args.config_path, args.config_name), args.overrides)
    if args.cfg:
        print(OmegaConf.to_yaml(config), end="")
        parser.exit()
    return config


def _find_file(folder: str | None, name: str) -> Path:
    """Hydra starts from the script's folder, which is now the working one, or else ours."""
    file = Path(name if name.endswith(".yaml") else f"{name}.yaml")
    if folder is None and file.name == str(file) == _DEFAULTS.name:
        return _DEFAULTS
    if (found := Path(folder or "conf") / file).is_file():
        return found.absolute()
    if (folder, str(file)) == ("conf", _DEFAULTS.name):
        return _DEFAULTS
    raise OptionError(f"the config file {found.absolute()} does not exist")


def _compose(file: Path, overrides: list[str]) -> dict[str, Any]:
    if not find_spec("hydra"):
        raise OptionError("this script needs Hydra; add it with: pip install 'megarun[hydra]'")
    from hydra import compose, initialize_config_dir

    defaults = OmegaConf.load(_DEFAULTS)

    def for_any_version(override: str) -> str:
        """Where an older NeMo needed `+`, the key may now exist."""
        added = _ADDITION.match(override)
        is_known = added and OmegaConf.select(defaults, added[1], default=_ABSENT) is not _ABSENT
        return f"+{override}" if is_known else override

    try:
        with initialize_config_dir(str(file.parent), version_base=None):
            own = compose(file.name, list(map(for_any_version, overrides)))
        config: Any = OmegaConf.to_container(OmegaConf.merge(defaults, own), resolve=True)
    except Exception as error:  # Hydra, OmegaConf and YAML share no base class
        raise OptionError(f"in {file.name} or its overrides: {error}") from error
    if unknown := [key for key in config if key not in defaults]:
        logger.warning("No effect: the keys %s.", summarize(unknown))
    for section in ("trainer", "inference", "chatbot_config"):
        if not isinstance(config[section], dict):
            raise OptionError(f"{section} must be a section of keys, not {config[section]!r}")
    return dict(config)
