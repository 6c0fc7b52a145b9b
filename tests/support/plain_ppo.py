"""PPO written out from its papers, one completion at a time, since TRL has no PPO trainer.

The clipped losses are from Schulman et al. (2017), GAE from Schulman et al. (2016), and the reward
of each token and the whitening from Ziegler et al. (2019). The value head is the one that Tunery
documents: a linear layer on the normalised last hidden state, which starts at 0.
"""

from dataclasses import dataclass
from statistics import mean
from types import SimpleNamespace

import torch
from torch.nn.functional import layer_norm
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.replay import Replay
from tests.support.stock_trl import Trained, as_messages, contains_reward


@dataclass
class Episode:
    prompt: list
    ids: list
    score: float
    old_log_probs: torch.Tensor = None
    old_values: torch.Tensor = None
    advantages: torch.Tensor = None
    returns: torch.Tensor = None


class PlainPpo:
    def __init__(self, folder, algorithm, learning_rate):
        self.folder, self.settings = folder, SimpleNamespace(**algorithm)
        self.policy, self.reference = (AutoModelForCausalLM.from_pretrained(folder) for _ in "ab")
        width = self.policy.config.hidden_size
        self.value_head = torch.nn.Linear(width, 1)
        for parameter in self.value_head.parameters():
            torch.nn.init.zeros_(parameter)
        self.optimizer = torch.optim.SGD(
            [
                {"params": self.policy.parameters(), "lr": learning_rate},
                {"params": self.value_head.parameters(), "lr": 0.1 / width},
            ]
        )

    def train(self, rows, steps):
        """Trains for `steps` steps.

        Each minibatch is an equal share of the rows, in their order.
        """
        groups, parts = [self._group(row) for row in rows], self.settings.minibatches
        episodes = [episode for group in groups for episode in group]
        size, losses, grad_norms = len(episodes) // parts, [], []
        for _ in range(steps):
            self._estimate_advantages(episodes)
            updates = [
                self._update(episodes[part * size : (part + 1) * size])
                for _ in range(self.settings.update_epochs)
                for part in range(parts)
            ]
            losses.append(mean(loss for loss, _ in updates))
            grad_norms.append(updates[-1][1])
        return Trained(losses, grad_norms, dict(self.policy.state_dict()))

    def _group(self, row):
        settings, tokenizer = self.settings, AutoTokenizer.from_pretrained(self.folder)
        messages = as_messages(row)["prompt"]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        prompts, group = [prompt] * settings.group_size, []
        for ids in Replay(self.folder).ids_for(prompts, settings.max_new_tokens):
            score = contains_reward(
                settings.graders, tokenizer.decode(ids, skip_special_tokens=True)
            )
            if ids[-1] not in self.policy.config.eos_token_id:
                score -= settings.missing_terminator_penalty
            group.append(Episode(prompt, ids, score))
        return group

    def _predict(self, model, episode):
        """Returns each token's log-probability, and the value of the state before it."""
        outputs = model(torch.tensor([episode.prompt + episode.ids]), output_hidden_states=True)
        before = slice(len(episode.prompt) - 1, -1)
        log_probs = (outputs.logits[0, before] / self.settings.temperature).log_softmax(dim=-1)
        hidden = outputs.hidden_states[-1][0, before]
        values = self.value_head(layer_norm(hidden, hidden.shape[-1:]))[:, 0]
        return log_probs[range(len(episode.ids)), episode.ids], values

    @torch.no_grad()
    def _estimate_advantages(self, episodes):
        settings, rewards = self.settings, []
        for episode in episodes:
            episode.old_log_probs, episode.old_values = self._predict(self.policy, episode)
            log_ratios = episode.old_log_probs - self._predict(self.reference, episode)[0]
            rewards.append(-settings.beta * log_ratios)
            rewards[-1][-1] += episode.score
        if settings.whiten_rewards:
            rewards = [one + torch.cat(rewards).mean() for one in _whitened(rewards)]
        advantages = []
        for episode, reward in zip(episodes, rewards, strict=True):
            next_values = torch.cat([episode.old_values[1:], torch.zeros(1)])
            errors = reward + settings.gamma * next_values - episode.old_values
            decay = (settings.gamma * settings.gae_lambda) ** torch.arange(len(errors))
            sums = [errors[t:] @ decay[: len(errors) - t] for t in range(len(errors))]
            advantages.append(torch.stack(sums))
            episode.returns = advantages[-1] + episode.old_values
        if settings.whiten_advantages:
            advantages = _whitened(advantages)
        for episode, advantage in zip(episodes, advantages, strict=True):
            episode.advantages = advantage

    def _update(self, episodes):
        """Returns the loss, and the norm of the policy's gradient."""
        loss = torch.cat([self._token_losses(episode) for episode in episodes]).mean()
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.cat(
            [parameter.grad.flatten() for parameter in self.policy.parameters()]
        ).norm()
        self.optimizer.step()
        return loss.item(), norm.item()

    def _token_losses(self, episode):
        settings = self.settings
        log_probs, values = self._predict(self.policy, episode)
        ratios = (log_probs - episode.old_log_probs).exp()
        clipped_ratios = ratios.clamp(1 - settings.clip, 1 + settings.clip)
        gains = torch.min(ratios * episode.advantages, clipped_ratios * episode.advantages)
        moves = (values - episode.old_values).clamp(-settings.value_clip, settings.value_clip)
        errors = torch.max(
            (values - episode.returns) ** 2, (episode.old_values + moves - episode.returns) ** 2
        )
        return -gains + settings.value_coefficient * errors / 2


def _whitened(parts):
    together = torch.cat(parts)
    return [(part - together.mean()) / (together.var() + 1e-8).sqrt() for part in parts]
