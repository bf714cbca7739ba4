"""verl's own `main_ppo`, on a Ray of one node with no GPU. It imports nothing of rlguard.

The arguments are a folder for the data and the logs, and then overrides of verl's configuration.
A small language model is trained with GRPO to write long words.
"""

import json
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = "EleutherAI/pythia-14m"
PROMPTS = ["The doctor found", "My team made", "Our city needed", "That student saw"]
WORKERS = int(os.environ.get("WORKERS", "1"))


def compute_score(solution_str: str, **_: object) -> float:
    words = solution_str.split()
    return sum(map(len, words)) / max(len(words), 1) / 10


def configuration(data: Path) -> list[str]:
    actor = {
        "model.path": MODEL,
        "model.use_remove_padding": False,
        "model.enable_gradient_checkpointing": False,
        "model.custom_chat_template": "'{{ messages[0].content }}'",
        "actor.strategy": "fsdp2",
        "actor.ppo_mini_batch_size": len(PROMPTS),
        "actor.ppo_micro_batch_size_per_gpu": 4,
        "actor.optim.lr": 2e-5,
        "actor.use_kl_loss": True,
        "actor.entropy_coeff": 0.001,
        "rollout.name": "stand_in",
        "rollout.n": 4,
        "rollout.tensor_model_parallel_size": WORKERS,
        "rollout.calculate_log_probs": True,
        "rollout.log_prob_micro_batch_size_per_gpu": 8,
        "rollout.agent.num_workers": 1,
        "ref.log_prob_micro_batch_size_per_gpu": 8,
    }
    settings = {f"actor_rollout_ref.{key}": value for key, value in actor.items()}
    for role in ("actor", "ref"):
        engine = f"actor_rollout_ref.{role}.fsdp_config"
        settings |= {f"{engine}.use_torch_compile": False, f"{engine}.model_dtype": "fp32"}
        settings[f"+{engine}.mixed_precision.param_dtype"] = "fp32"
    settings |= {
        "+actor_rollout_ref.model.override_config.attn_implementation": "sdpa",
        "+actor_rollout_ref.model.override_config.num_key_value_heads": 4,  # verl reads it.
        "algorithm.adv_estimator": "grpo",
        "algorithm.rollout_correction.rollout_is": "token",
        "data.train_files": data,
        "data.val_files": data,
        "data.train_batch_size": len(PROMPTS),
        "data.max_prompt_length": 8,
        "data.max_response_length": 6,
        "data.dataloader_num_workers": 0,
        "data.filter_overlong_prompts": False,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": __file__,
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": WORKERS,
        "trainer.logger": "[file]",
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.total_epochs": 12,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "hydra.run.dir": data.parent,
    }
    return [f"{key}={value}" for key, value in settings.items()]


def main(folder: Path, overrides: list[str]) -> None:
    def prepend(variable: str, value: object, separator: str) -> None:
        os.environ[variable] = separator.join(filter(None, [str(value), os.getenv(variable)]))

    prepend("VERL_USE_EXTERNAL_MODULES", "cpu_platform,rollout_engine", ",")
    prepend("PYTHONPATH", HERE, os.pathsep)
    os.environ |= {
        "VERL_FILE_LOGGER_PATH": str(folder / "log.jsonl"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
        "USE_HUB_KERNELS": "0",  # None can be chosen for the empty model of a rank above 0.
    }
    import ray._private.node
    from verl.trainer import main_ppo

    # Even with no dashboard and no usage statistics, this process asks the clouds' metadata
    # services where it runs.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray.init(address="local", num_cpus=16, num_gpus=WORKERS, object_store_memory=2**29)

    data = folder / "prompts.jsonl"
    rows = (
        {
            "prompt": [{"role": "user", "content": prompt}],
            "data_source": "long words",
            "reward_model": {"ground_truth": ""},
        }
        for prompt in PROMPTS
    )
    data.write_text("\n".join(map(json.dumps, rows)))
    sys.argv[1:] = [*configuration(data), *overrides]
    main_ppo.main()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
