"""The reference of config keys, as help text and as a page: python -m jaxgpt.config.reference > docs/config.md"""

from jaxgpt.config.load import load_config, preset_names
from jaxgpt.config.schema import ALTERNATIVES, GROUPS, SETTINGS
from jaxgpt.config.setting import Setting

_INTRODUCTION = """# Config reference

<!-- Generated: python -m jaxgpt.config.reference > docs/config.md -->

`--config` takes a preset's name, a run's workdir, or a Python file like those in `configs/`:

```python
import jaxgpt


def get_config():
    config = jaxgpt.default_config("gpt2_124m")  # an ml_collections.ConfigDict; with no name, the defaults below
    config.model.num_layers = 24
    return config
```

Flags go over that: `--config.model.bias=false`, `--config.model.bias false` and `--noconfig.model.bias` are the same,
and `None` unsets a key. A size that follows from others follows an override of them, unless it is set itself.
A value that a file sets counts exactly as the same flag would. [limits.md](limits.md) has the other limits.
"""


def help_text() -> str:
    lines = ["config keys, each set with --config.KEY=VALUE:"]
    for key, setting in SETTINGS.items():
        default = "" if setting.default is None else f" (default: {setting.default})"
        lines.append(f"  {key}{default}\n      {_meaning(setting)}")
    return "\n".join(lines)


def page() -> str:
    lines = [_INTRODUCTION, "Each of these sets says one thing in several ways. A flag replaces the preset's choice.\n"]
    lines += [f"- {', '.join(f'`{key}`' for key in keys)}" for keys in ALTERNATIVES]
    columns = ["model.num_layers", "model.hidden_size", "model.num_attention_heads", "model.seq_length"]
    columns += ["train.global_batch_size", "train.precision"]
    lines += ["\n## Presets\n", "| Preset | Layers | Hidden | Heads | Sequence | Batch | Precision |", "|---" * 7 + "|"]
    for name in preset_names():
        config = load_config(name)
        lines.append(f"| `{name}` | {' | '.join(str(config[key]) for key in columns)} |")
    for name, group in GROUPS.items():
        lines += [f"\n## {name}\n", f"{group.__doc__}\n", "| Key | Default | Meaning | Range |", "|---|---|---|---|"]
        for key, setting in SETTINGS.items():
            if key.startswith(f"{name}."):
                default = "unset" if setting.default is None else f"`{setting.default}`"
                lines.append(f"| `{key}` | {default} | {_meaning(setting)} | {setting.range()} |")
    return "\n".join(lines) + "\n"


def _meaning(setting: Setting) -> str:
    choices = f" One of {', '.join(f'`{choice}`' for choice in setting.choices)}." if setting.choices else ""
    return setting.meaning + choices


if __name__ == "__main__":
    print(page(), end="")
