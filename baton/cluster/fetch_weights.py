"""Downloads a model's weights in a child process, which holds up no other model and can be killed at any time."""

import os

from baton.config.drafters import fetch_drafters
from baton.config.plan import ClusterPlan, launched_workers
from baton.config.schema import ClusterConfig, WorkerConfig
from baton.errors import SetupError
from baton.lifeline import Lifeline
from baton.models.locate import locate_model
from baton.models.weights.files import weight_files
from baton.processes import ChildDied, child_process


def may_lack_weights(plan: ClusterPlan, config: ClusterConfig) -> bool:
    if not plan.launched:
        return False
    drafters = [worker.speculative_config for *_, worker in launched_workers(config)]
    has_own = all(path.is_file() for path in weight_files(plan.files.folder))
    return not has_own or any(keys and keys.speculative_model for keys in drafters)


async def fetch_weights(config: ClusterConfig) -> None:
    """Fetches the weights of the model and of its drafters, or raises a SetupError."""
    model = config.model, True, config.revision, not config.tokenizer
    drafters = [w.model_dump(include={"speculative_config"}, exclude_unset=True) for *_, w in launched_workers(config)]
    async with child_process(__name__) as child:
        try:
            answer = await child.ask(model=model, drafters=drafters)
        except ChildDied as death:
            raise SetupError(f"the download of the weights {death}") from None
    if "error" in answer:
        raise SetupError(answer["error"])


def _main() -> None:
    launcher = Lifeline()
    wanted = launcher.receive()
    try:
        fetch_drafters(list(map(WorkerConfig.model_validate, wanted["drafters"])))
        locate_model(*wanted["model"])
    except SetupError as error:
        launcher.send(error=str(error))
    else:
        launcher.send()
    os._exit(0)  # the lifeline's thread is still reading


if __name__ == "__main__":
    _main()
