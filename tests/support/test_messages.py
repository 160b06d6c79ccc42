from pathlib import Path

from autonode.support.messages import format_command, format_option, use_command_line_syntax


def format_examples():
    return [
        format_option("time_column"),
        format_option("strict", True),
        format_command("resume", Path("my run"), time="1m"),
    ]


def test_python_callers_see_keywords_and_the_command_line_sees_flags():
    with use_command_line_syntax():
        assert format_examples() == ["--time-column", "--strict", "autonode resume 'my run' --time 1m"]
    assert format_examples() == ["time_column=", "strict=True", "autonode.resume('my run', time='1m')"]
