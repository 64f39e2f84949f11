package main

import (
	"bufio"
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// scripts travel inside the binary, so that it runs anywhere.
//
//go:embed *.py
var scripts embed.FS

// job is the Job of peer_job.py.
type job struct {
	Case      string  `json:"case"`
	Mode      string  `json:"mode"`
	Peer      string  `json:"peer"`
	Family    string  `json:"family"`
	Size      size    `json:"size"`
	Device    string  `json:"device"`
	Precision string  `json:"precision"`
	Threads   int     `json:"threads"`
	BudgetS   float64 `json:"budget_s"`
}

// runPeers calls found with each measurement of peers.py, as it comes.
func runPeers(ctx context.Context, python string, args []string, jobs []job, found func(measurement)) (err error) {
	folder, err := os.MkdirTemp("", "fusegraph-peers")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(folder)) }()
	input, err := json.Marshal(jobs)
	if err = errors.Join(err, os.CopyFS(folder, scripts)); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, python, append([]string{filepath.Join(folder, "peers.py")}, args...)...)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	output, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("the peers need Python with PyTorch and JAX; name it with -python, or skip them with -peers none: %w", err)
	}
	lines := bufio.NewScanner(output)
	for lines.Scan() {
		var m measurement
		if json.Unmarshal(lines.Bytes(), &m) == nil { // a library may print there as it loads
			found(m)
		}
	}
	return errors.Join(lines.Err(), cmd.Wait())
}
