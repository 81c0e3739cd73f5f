from pathlib import Path

import click

from jaxmodels.cli.common import DEVICE_FLAGS, PATH, Common, common_flags
from jaxmodels.errors import InputError


@click.command()
@common_flags(unused=("dtype", "quant", *DEVICE_FLAGS))
@click.option("--tower", required=True, help="A checkpoint that has the tower, named as --ckpt is.")
@click.option("--tower-config", metavar="FILE", help="Its config.json, if it has none and is not a released size.")
@click.option("--out", type=PATH, required=True, help="A new folder.")
def graft(common: Common, tower: str, tower_config: str | None, out: Path) -> None:
    """Attach a tower to a text-only export, which may be quantised in any way."""
    from jaxmodels.checkpoint.graft import towers
    from jaxmodels.checkpoint.read.opening import open_checkpoint
    from jaxmodels.checkpoint.write.save import require_new_folder

    if common.adapter:
        raise InputError("`graft` copies files as they are. Merge the adapter with `export --to safetensors` first.")
    require_new_folder(out)
    tower_checkpoint = open_checkpoint(tower, tower_config, common.tokenizer, tower="vision")
    record = towers.graft(common.ckpt, tower_checkpoint, out, common.config)
    text = f"Wrote {out}, with {record['visual_tensor_count']} new tensors in {record['visual_output_shard']}"
    common.report({"out": str(out), **record}, text)
