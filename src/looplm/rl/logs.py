"""The trainer's logs, with a plot of the reward in place of the loss."""

lazy from matplotlib.figure import Figure

from looplm.train.folder import REWARD_PLOT
from looplm.train.logs import Entry, Logs

_PANELS = {"reward": "reward", "response_tokens": "tokens in a response", "useful": "share of groups that disagree"}


class RewardLogs(Logs):
    plot_name = REWARD_PLOT

    def figure(self, entries: list[Entry]) -> Figure:
        figure = Figure((4 * len(_PANELS), 3.2), layout="constrained")
        for axes, (key, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
            axes.plot([each["step"] for each in entries], [each[key] for each in entries], lw=0.8, label="sampled")
            axes.set(xlabel="step", title=title)
        validations = _validations(entries)
        for stage, points in validations.items():
            label = f"validation in stage {stage}, greedy" if len(validations) > 1 else "validation, greedy"
            figure.axes[0].plot(list(points), list(points.values()), "o-", label=label)
        if validations:
            figure.axes[0].legend()
        return figure


def _validations(entries: list[Entry]) -> dict[int, dict[int, float]]:
    """The rewards by stage and step. Stages may have different problems, so each has a line of its own."""
    rewards: dict[int, dict[int, float]] = {}
    for entry in entries:
        if "start_validation_reward" in entry:
            rewards[entries[-1]["stage"]] = {0: entry["start_validation_reward"]}
        if "validation_reward" in entry:
            rewards.setdefault(entry["stage"], {})[entry["step"]] = entry["validation_reward"]
    return rewards
