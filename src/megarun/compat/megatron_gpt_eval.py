"""Generate, score and serve, in place of NeMo 1's megatron_gpt_eval.py and MegatronGPTModel."""

import logging
import re
import secrets
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megarun.cli.terminal import read_text, run_program, write
from megarun.compat.lightning import NLPDDPStrategy, NLPSaveRestoreConnector, Trainer, hardware_of
from megarun.compat.nemo1 import (
    LengthParam,
    MegatronGPTModel,
    MegatronServer,
    SamplingParam,
    answer,
    generate,
    layout_in,
    parse_request,
    read_config,
)
from megarun.compat.shared import Hardware, api_login, job_size, load_on, new_parser
from megarun.errors import OptionError, PromptError, summarize
from megarun.fields import flag, integer
from megarun.jobs.batch.rows import parse_json
from megarun.server.connections import check_can_listen
from megarun.server.settings import Login, PageDefaults, ServerSettings
from megarun.urls import as_path

_DEFAULTS = Path(__file__).parent / "conf" / "megatron_gpt_inference.yaml"
_ADDITION = re.compile(r"\+([\w.]+)=")
_ABSENT = object()

__all__ = [
    "LengthParam",
    "MegatronGPTModel",
    "MegatronServer",
    "NLPDDPStrategy",
    "NLPSaveRestoreConnector",
    "SamplingParam",
    "Trainer",
    "generate",
]

logger = logging.getLogger("megarun.compat.megatron_gpt_eval")  # also when it is __main__

Config = dict[str, Any]

_PREDICT_BATCH_SIZE = 2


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


def _find_model(config: Config) -> tuple[str, str | None]:
    """Its path, and the file that describes it."""
    if config["gpt_model_file"]:
        return str(config["gpt_model_file"]), None
    if not config["checkpoint_dir"]:
        raise OptionError("set gpt_model_file, or checkpoint_dir and checkpoint_name")
    path = as_path(str(config["checkpoint_dir"])) / str(config["checkpoint_name"] or "")
    return str(path.absolute()), config["hparams_file"]


def _read_prompts(config: Config) -> list[Any]:
    prompts = config["prompts"] or []
    if not isinstance(prompts, list):
        raise PromptError(f"prompts must be a list, as in prompts=[one,two], not {prompts!r}")
    if file := config["prompts_jsonl"]:
        for number, line in enumerate(read_text(str(file)).split("\n"), 1):
            try:
                prompts += [parse_json(line)] if line.strip() else []
            except PromptError as error:
                raise PromptError(f"{file}, line {number}: {error}") from None
    for prompt in prompts:
        if not isinstance(prompt, str | list):
            raise PromptError(f"the prompt {prompt!r} is not text; put it in quotes")
        if type(prompt) is not type(prompts[0]):
            raise PromptError("prompts must be all texts or all conversations; try prompts=[]")
    return prompts


def _choose_hardware(config: Config, path: str, hparams: str | None) -> Hardware:
    hardware = hardware_of(Trainer(**config["trainer"]))
    names = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")]
    given = {name: config[name] for name in names if integer(-1)(name, config[name]) > 0}
    has_several = max(hardware.num_devices, job_size()) > 1
    saved = read_config(path, override=hparams) if has_several else DictConfig({})
    sizes = {name: given.get(name) or saved.get(name) for name in names}
    return replace(hardware, layout=layout_in(sizes))


def _choose_server(config: Config) -> ServerSettings | None:
    if flag("share", config["share"]):
        raise OptionError("share=True would publish the model through a tunnel; use a proxy")
    has_page = flag("web_server", config["web_server"])
    if not flag("server", config["server"]):
        if has_page:
            logger.warning("No effect: web_server=True, which needs server=True.")
        return None
    settings = ServerSettings(host=str(config["host"]), port=config["port"], login=api_login())
    if has_page:
        settings = replace(
            settings,
            page_port=config["web_port"],
            page_login=_page_login(config),
            page=_page_defaults(config),
        )
    check_can_listen(settings)
    return settings


def _page_login(config: Config) -> Login:
    username, password = str(config["username"]), config["password"]
    if password is None:
        password = secrets.token_urlsafe(12)
        logger.warning("Log in to the web page as %s, with the password %s", username, password)
    return Login(username=username, password=str(password))


def _page_defaults(config: Config) -> PageDefaults:
    if not flag("chat", config["chat"]):
        return PageDefaults()
    chat = config["chatbot_config"]
    return PageDefaults(
        chat=True,
        system=str(chat["system"] or ""),
        user=str(chat["user"]),
        assistant=str(chat["assistant"]),
        attributes=chat["attributes"] if chat["value"] else (),
    )


def _print_block(value: object) -> None:
    write(f"{'*' * 27}\n{value!r}\n{'*' * 27}\n")


def _run_script() -> None:
    config = read_command_line(__doc__)
    server, (path, hparams) = _choose_server(config), _find_model(config)
    prompts, inference = _read_prompts(config), config["inference"]
    if not (prompts or server):
        raise PromptError("there are no prompts")
    is_scoring = flag("inference.compute_logprob", inference["compute_logprob"])
    request = parse_request(prompts, inference, is_scoring) if prompts else None
    hardware = _choose_hardware(config, path, hparams)
    with load_on(hardware, path, config=hparams, is_isolated=bool(server)) as llm:
        if request:
            if inference["add_BOS"] is None and llm.tokenizer.bos_id is not None:
                request = parse_request(prompts, inference | {"add_BOS": True}, is_scoring)
            answers, size = answer(llm, request, is_scoring), _PREDICT_BATCH_SIZE
            _print_block(answers.reply())
            starts = range(0, len(answers.results), size)
            _print_block([answers.reply(slice(start, start + size)) for start in starts])
        if server:
            from megarun.server.app import Server

            Server(llm, server).serve()


def main() -> None:
    run_program(_run_script)


if __name__ == "__main__":
    main()
