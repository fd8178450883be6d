"""Refuses data whose records are for another task, before a run starts. The encoder would skip them one by one."""

from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.record import TEXT_KINDS
from megatron_patch.errors import UserError
from megatron_patch.registry import PAYLOADS


def require_kinds(dataset: Dataset, encoder: object) -> None:
    """An encoder names its `record_kind`, if it is that of a payload with `trained_by`."""
    wanted = getattr(encoder, "record_kind", None)
    for kind, where in dataset.kinds().items():
        if kind == wanted:
            continue
        if wanted:
            payload, other = PAYLOADS[wanted], "Set train.task=chat, or leave" if kind in TEXT_KINDS else "Leave"
            raise UserError(
                f"train.task={payload.trained_by} takes only {payload.plural or wanted}, and {dataset.name} has "
                f"other samples, such as {where}. {other} those out."
            )
        if kind in PAYLOADS and (task := PAYLOADS[kind].trained_by):
            raise UserError(
                f"{dataset.name} has {PAYLOADS[kind].plural or kind}, such as {where}, which this task cannot use. "
                f"Set train.task={task}, or leave those out."
            )
