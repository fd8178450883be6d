"""A model card with the hub's metadata, from the facts of provenance.json."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from megatron_patch.checkpoint.descriptions import PROVENANCE_FILE
from megatron_patch.config.keys import as_typed

type Facts = dict[str, Any]

_COUNTS = ("eval_labelled_tokens", "eval_samples", "eval_skipped")
_ABOUT_THE_RUN = ("task", "step", "samples", "from_random_weights", "trained_with")


def model_card(facts: Facts, is_adapter: bool, chats: bool) -> str:
    """A model that `chats` is one that transformers can load."""
    title = ("A LoRA adapter" if is_adapter else "A model") + (f" made from {facts['base']}" if "base" in facts else "")
    run = {name: facts[name] for name in _ABOUT_THE_RUN if name in facts}
    run |= {"loss": loss} if (loss := facts.get("metrics", {}).get("loss")) is not None else {}
    keys = {f"lora.{name}": value for name, value in facts.get("lora", {}).items()} | facts.get("keys", {})
    sections = {
        "Base": facts.get("base_models", []),
        "Data": facts.get("datasets", []),
        f"Validation at step {facts.get('step')}": [
            {"dataset": each["name"], **each["metrics"]} for each in _results(facts)
        ],
        "Training": [{"name": name, "value": value} for name, value in (run | keys).items()],
        "Exported with": [facts["versions"]],
    }
    return (
        "\n\n".join(
            [
                f"---\n{_metadata(facts, title, is_adapter, chats).to_yaml()}\n---",
                f"# {title}",
                f"Exported by megatron-patch. `{PROVENANCE_FILE}` holds the same facts. "
                "The base model's licence applies.",
                *(f"## {heading}\n\n{_table(rows)}" for heading, rows in sections.items() if rows),
            ]
        )
        + "\n"
    )


def _metadata(facts: Facts, title: str, is_adapter: bool, chats: bool) -> ModelCardData:
    """The hub refuses a card whose `base_model` or `datasets` name anything but its own repositories."""
    bases = [] if facts.get("from_random_weights") else facts.get("base_models", [])
    base_ids = _hub_ids(bases[:1] if is_adapter else bases)
    task = "image-text-to-text" if chats else None
    results = [
        EvalResult(
            task_type=task or facts["task"],
            dataset_type=each.get("hub_id") or each["name"],
            dataset_name=each["name"],
            dataset_config=each.get("part") or each.get("config"),
            dataset_revision=each.get("commit"),
            metric_type=name.removeprefix("eval_"),
            metric_value=value,
        )
        for each in _results(facts)
        for name, value in each["metrics"].items()
        if name not in _COUNTS
    ]
    return ModelCardData(
        base_model=base_ids[0] if len(base_ids) == 1 else base_ids or None,
        base_model_relation=("adapter" if is_adapter else "finetune") if base_ids else None,
        library_name="peft" if is_adapter else "transformers" if chats else None,
        pipeline_tag=task,
        datasets=_hub_ids(each for each in facts.get("datasets", []) if each["use"] == "training") or None,
        tags=["megatron-patch", *(["lora"] if is_adapter else [])],
        model_name=title if results else None,
        eval_results=results or None,
        **facts.get("licence", {}),
    )


def _hub_ids(entries: Iterable[Facts]) -> list[str]:
    return list(dict.fromkeys(each["hub_id"] for each in entries if "hub_id" in each))


def _results(facts: Facts) -> Iterator[Facts]:
    """Those of all validation data together, unless they are one dataset's, and then each dataset's."""
    datasets = facts.get("metrics_by_dataset", [])
    overall = {name: value for name, value in facts.get("metrics", {}).items() if name.startswith("eval_")}
    if overall and len(datasets) != 1:
        yield {"name": "validation", "metrics": overall}
    for each in datasets:
        yield each | {"name": f"{each['name']}/{each['part']}"} if "part" in each else each


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = [name for name in dict.fromkeys(name for row in rows for name in row) if name != "hub_id"]
    cells = ([_cell(row[name]) if name in row else "" for name in columns] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells))


def _cell(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else as_typed(value)
    return "`" + text.replace("|", "\\|") + "`"
