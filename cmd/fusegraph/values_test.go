package main

import (
	"os"
	"testing"
)

func TestIntegersAreExact(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, os.WriteFile("g.fg", []byte("fusegraph 1\nx = input() type=i64[7] \"x\"\nn = input() type=i32[] \"n\"\nreturn x, n\n"), 0o600))
	const given = `{"x": [9007199254740993, 9223372036854775807, -9223372036854775807, "9007199254740995", 9007199254740997.0, 1e18, true], "n": 2147483647}`
	expect(t, given, "run g.fg -inputs - -json", 0,
		"[9007199254740993,9223372036854775807,-9223372036854775807,9007199254740995,9007199254740997,1000000000000000000,1]", "[2147483647]")
	expect(t, given, "run g.fg -inputs - -resident", 0, "= 9007199254740993 ", "min -9223372036854775807,", "max 9223372036854775807)")
	check(t, os.WriteFile("sub.fg", []byte("fusegraph 1\na = input() type=i64[]\nb = input() type=i64[]\nreturn sub(a, b)\n"), 0o600))
	expect(t, `{"#0": 9007199254740993, "#1": 9007199254740992}`, "run sub.fg -inputs - -precision bf16 -check", 0, "i64[] = 1\n", "relative error 0 ")
	for _, number := range []string{"9223372036854775808", "9007199254740993.5", "1.00000000000000000001", "1e-400", "1e400", "NaN"} {
		expect(t, `{"x": [0, 0, 0, 0, 0, 0, `+number+`]}`, "run g.fg -inputs -", 1, "element 6: i64 cannot hold "+number)
	}
	expect(t, `{"n": 2147483648}`, "run g.fg -inputs -", 1, "i32 cannot hold")
}

func TestAmbiguousInputsAreRefused(t *testing.T) {
	for stdin, want := range map[string]string{
		`{"w": [1, 2], "w": [3, 4]}`:  `"w" is given twice`,
		`{"w": [1, 2], "#1": [3, 4]}`: `"w" is given twice`,
		`{"w": [1, "1,5"]}`:           `want a number, got "1,5"`,
		`null`:                        "want a JSON object",
	} {
		expect(t, stdin, "run -device cpu -inputs - testdata/small.fg", 1, want)
	}
	expect(t, "", "run - -inputs -", 2, "both be standard input")
}
