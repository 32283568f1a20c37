"""AU on null://, where all that is lost is raydlio's own overhead."""

import argparse
import tempfile

import raydlio

CASES = [(1, 0.0035), (2, 0.0035), (2, 0.0004)]  # Ranks and step; 3.5 ms is cosmoflow's on h100.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="the length of an epoch")
    seconds = parser.parse_args().seconds
    print("ranks  step     AU              slept / configured")
    for ranks, step_s in CASES:
        workload = raydlio.Workload.preset("cosmoflow", "h100").override(
            {
                "train.computation_time": step_s,
                "train.total_training_steps": int(seconds / step_s),
                "train.epochs": 3,
            }
        )
        with tempfile.TemporaryDirectory() as results:
            result = raydlio.run(
                workload,
                data_dir="null://",
                num_accelerators=ranks,
                results_dir=results,
                progress=False,
            )
        slept = result.steps["compute_s"].to_numpy().mean() / step_s
        train = result.train
        print(
            f"{ranks:5}  {step_s * 1e3:.1f} ms   {train.au_percent:.2f}% ± "
            f"{train.au_stdev_percent:.2f}   {slept:.4f}"
        )


if __name__ == "__main__":
    main()
