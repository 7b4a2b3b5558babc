"""The methods by name."""

from runner.methods.base import Method
from runner.methods.cpo import CPO
from runner.methods.dpo import DPO
from runner.methods.grpo import GDPO, GRPO
from runner.methods.ipo import IPO
from runner.methods.kto import KTO
from runner.methods.orpo import ORPO
from runner.methods.reward import Reward
from runner.methods.rloo import RLOO
from runner.methods.sft import SFT, Pretrain
from runner.methods.simpo import SimPO

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (SFT, Pretrain, Reward, DPO, IPO, ORPO, SimPO, CPO, KTO, GRPO, GDPO, RLOO)
}
