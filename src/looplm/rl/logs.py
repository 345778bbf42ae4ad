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
        checks = [(0, each["start_validation_reward"]) for each in entries if "start_validation_reward" in each]
        checks += [(each["step"], each["validation_reward"]) for each in entries if "validation_reward" in each]
        if checks:
            figure.axes[0].plot(*zip(*checks, strict=True), "o-", label="validation, greedy")
            figure.axes[0].legend()
        return figure
