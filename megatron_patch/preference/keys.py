"""The `preference.*` keys."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from megatron_patch.config import keys
from megatron_patch.config.keys import Amount, Keys, Positive
from megatron_patch.errors import UserError

key = partial(keys.key, affects="rows")
of_loss = partial(key, follows="preference.loss")


@dataclass
class PreferenceKeys(Keys):
    section = "preference"

    loss: Literal["dpo", "hinge", "ipo", "mpo", "simpo", "orpo"] = key(
        "dpo", "`simpo` and `orpo` have no reference. That of the others is the model at step 0.", traits=("published",)
    )
    beta: Positive | None = of_loss(None, "Scales the rewards. By default 0.1, or for `simpo` 2.")
    gamma: Amount | None = of_loss(
        None, "For `simpo`: by how much the chosen answer's reward should lead. By default 1."
    )
    mpo_weights: list[Amount] | None = of_loss(
        None, "For `mpo`: of DPO, of each answer's own reward, and of the chosen tokens' loss. By default [0.8,0.2,1]."
    )

    @property
    def has_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    @property
    def takes_margins(self) -> bool:
        return self.loss not in ("ipo", "orpo")

    @classmethod
    def refusal(cls, name: str, user: str) -> str:
        return f"{name} has no effect on {user}. Set train.task=preference, or remove the key."

    def validate(self) -> None:
        for name, loss in (("gamma", "simpo"), ("mpo_weights", "mpo")):
            if getattr(self, name) is not None and self.loss != loss:
                raise UserError(
                    f"preference.{name} has no effect on preference.loss={self.loss}. "
                    f"Set preference.loss={loss}, or preference.{name}=null."
                )
        if self.mpo_weights is not None and (len(self.mpo_weights) != 3 or not any(self.mpo_weights)):
            raise UserError("preference.mpo_weights needs three numbers that are not all 0, such as [0.8,0.2,1].")
