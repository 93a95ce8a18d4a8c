"""The released interface remains. test_harnesses.py and test_monitoring.py check the parts that need a server."""

import pytest

import released


def test_the_released_flags_variables_and_subcommands_remain():
    released.assert_kept("command line", released.command_line())


def test_the_released_python_signatures_remain():
    released.assert_kept("python", released.python_api())


def test_a_removal_fails_and_an_addition_does_not(monkeypatch):
    def larger(self, prompts, sampling_params=None, *, use_tqdm=True, lora_request=None, priority=0): ...

    def smaller(self, prompts, sampling_params=None, *, lora_request=None): ...

    monkeypatch.setattr("shardline.LLM.generate", larger)
    released.assert_kept("python", released.python_api())
    monkeypatch.setattr("shardline.LLM.generate", smaller)
    with pytest.raises(AssertionError, match=r"LLM\.generate takes use_tqdm"):
        released.assert_kept("python", released.python_api())
