"""What every spelling of `datagen` prints when it is done."""

from raydlio.jobs.generating import Generated
from raydlio.units import counted, format_bytes, format_rate, format_seconds


def datagen_summary(done: Generated) -> str:
    text = f"{counted(done.files, 'file')} in {done.data_dir}"
    if done.files_written:
        text += (
            f": wrote {done.files_written:,} ({format_bytes(done.bytes_written)}) in "
            f"{format_seconds(done.duration_s)}, at {format_rate(done.bytes_per_s)}"
        )
    if kept := done.files - done.files_written:
        text += f"; {kept:,} there already"
    return text
