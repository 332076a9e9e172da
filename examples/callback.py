"""Save and stop once the validation loss has reached a target.

jaxgpt train --extension examples/callback.py --config.train.callbacks=stop_at --config.stop_at.loss=3.5 \\
    --config.train.eval_interval=20
"""

from jaxgpt.extend import register_callback


@register_callback("stop_at")
class StopAtTarget:
    def __init__(self, *, loss: float = 3.28):
        self.target = loss

    def on_evaluation(self, run, losses):
        if losses.get("valid_loss", float("inf")) <= self.target:
            run.stop(f"the validation loss has reached {self.target}")
