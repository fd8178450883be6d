"""A plugin with the example's lenient scores, so that the untuned model is not marked down for its wording."""

import runpy
from pathlib import Path

from megatron_patch import register_metric

classes_named = runpy.run_path(str(Path(__file__).with_name("fashion.py")))["classes_named"]

register_metric("right_class", lambda row: row.references[0] in classes_named(row.answer), title="Right")
register_metric("any_class", lambda row: bool(classes_named(row.answer)), title="Names a class")
