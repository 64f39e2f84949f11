package main

import (
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestInputsAreNeverOverwritten(t *testing.T) {
	const text = "fusegraph 1\nx = input() type=f32[2] \"x\"\nreturn exp(x)\n"
	kept := map[string]string{"a.fg": text, "b.fg": text, "in.json": `{"x": [1, 2]}`}
	t.Chdir(t.TempDir())
	for name, content := range kept {
		check(t, os.WriteFile(name, []byte(content), 0o600))
	}
	check(t, os.Symlink("a.fg", "soft"))
	check(t, os.Mkdir("common", 0o700))
	check(t, os.Link("a.fg", "common/types.cuh"))
	for line, want := range map[string]string{
		"explain -json a.fg b.fg":                    "a.fg, which is not a report",
		"explain -json in.json b.fg":                 "in.json, which is not a report",
		"explain -html ./a.fg a.fg":                  "overwrite the input a.fg",
		"explain -dot soft a.fg":                     "overwrite the input a.fg",
		"explain -json a.fg common/types.cuh":        "overwrite the input common/types.cuh",
		"explain -inputs in.json -json in.json a.fg": "overwrite the input in.json",
		"explain -target sm_80 -dump . soft":         "overwrite the input soft",
		"explain -html both -dot ./both a.fg":        "overwrite the output both",
	} {
		expect(t, "", line, 1, want)
	}
	redirected, err := os.Open("a.fg")
	check(t, err)
	defer redirected.Close()
	if status := dispatch(strings.Fields("explain -target sm_80 -dump . -"), console{redirected, io.Discard, io.Discard}); status != 1 {
		t.Errorf("a dump over standard input has the status %d", status)
	}
	for name, want := range kept {
		if got, err := os.ReadFile(name); err != nil || string(got) != want {
			t.Errorf("%s holds %q: %v", name, got, err)
		}
	}
	for range 2 {
		expect(t, "", "explain -target sm_80 -html r.html -json r.json -dot r.dot -dump out a.fg", 0)
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestFailedWritesFail(t *testing.T) {
	const run = "run -device cpu -check testdata/small.fg"
	for _, line := range []string{"help", "run -h", "version", "explain -device cpu testdata/small.fg", run, run + " -json"} {
		var log strings.Builder
		if status := dispatch(strings.Fields(line), console{nil, fullDisk{}, &log}); status != 1 || !strings.Contains(log.String(), syscall.ENOSPC.Error()) {
			t.Errorf("fusegraph %s: status %d, and the message %q", line, status, &log)
		}
	}
	if status := dispatch(strings.Fields(run), console{nil, io.Discard, fullDisk{}}); status != 1 {
		t.Errorf("-check was lost, and the status is %d", status)
	}
	if _, err := os.Stat("/dev/full"); err == nil {
		expect(t, "", "explain -device cpu -json /dev/full testdata/small.fg", 1, "no space")
	}
}

func TestOtherEncodingsAreNamed(t *testing.T) {
	expect(t, "fusegraph 1\r\n// gr\xf6\xdfe\r\nreturn", "explain -", 1, "line 2", "save the file as UTF-8")
	expect(t, "{\n\"gr\xf6\xdfe\": 1}", "run testdata/small.fg -inputs -", 1, "line 2", "save the file as UTF-8")
}
