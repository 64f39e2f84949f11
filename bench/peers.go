package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"
	"unicode"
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
	Precision string  `json:"precision"`
	Device    string  `json:"device"`
	Threads   int     `json:"threads"`
	BudgetS   float64 `json:"budget_s"`
	Lock      string  `json:"lock"`
	Folder    string  `json:"folder"`
}

// python starts peers. Each has its own process, so a crash or a hang costs only that peer.
type python struct {
	*settings
	folder string        // temporary: the scripts and the lock
	caches string        // for this hardware
	places chan struct{} // one for each peer that is compiling
}

func newPython(s *settings, hardware string) (*python, error) {
	folder, err := os.MkdirTemp("", "fusegraph-peers")
	if err != nil {
		return nil, err
	}
	p := &python{s, folder, folder, make(chan struct{}, s.jobs)}
	if s.cache != "" {
		p.caches = filepath.Join(s.cache, slug(hardware))
	}
	if err := os.CopyFS(folder, scripts); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

func slug(text string) string {
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }), "-")
}

func (p *python) close() error { return os.RemoveAll(p.folder) }

// prepare returns once the peer has compiled or failed.
func (p *python) prepare(j job, deadline time.Time) *contender {
	p.places <- struct{}{}
	defer func() { <-p.places }()
	c := &contender{measurement: measurement{Case: j.Case, Mode: j.Mode, By: j.Peer}}
	j.Device, j.Threads, j.BudgetS = p.device, runtime.GOMAXPROCS(0), p.budget.Seconds()
	j.Lock, j.Folder = filepath.Join(p.folder, "lock"), filepath.Join(p.caches, j.Case+"-"+j.Mode+"-"+j.Precision)
	peer, err := p.start(j.Folder)
	if err != nil {
		c.fail(err)
		return c
	}
	c.release = peer.stop
	c.round = func() (float64, error) {
		var m measurement
		err := peer.ask("time", &m, roundLimits[p.device]+2*p.budget)
		return m.Micros, err
	}
	c.fail(peer.ask(j, &c.measurement, time.Until(deadline)))
	return c
}

var roundLimits = map[string]time.Duration{"cuda": 20 * time.Second, "cpu": 3 * time.Minute}

// process is peers.py, running.
type process struct {
	cmd     *exec.Cmd
	kill    context.CancelFunc
	in      io.Writer
	answers *json.Decoder
}

func (p *python) start(folder string) (*process, error) {
	if err := os.MkdirAll(folder, 0o750); err != nil {
		return nil, err
	}
	ctx, kill := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, p.python, filepath.Join(p.folder, "peers.py"))
	cmd.Stderr = os.Stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	err := errors.Join(inErr, outErr)
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		kill()
		return nil, err
	}
	return &process{cmd, kill, in, json.NewDecoder(out)}, nil
}

// ask sends a line, and reads the answer into m.
func (p *process) ask(question any, m *measurement, limit time.Duration) error {
	answered := make(chan error, 1)
	answer := *m
	go func() { answered <- errors.Join(json.NewEncoder(p.in).Encode(question), p.answers.Decode(&answer)) }()
	select {
	case <-time.After(limit):
		return errors.New("timed out")
	case err := <-answered:
		if err != nil {
			return fmt.Errorf("its process died: %w", err)
		}
	}
	if answer.Failure != "" {
		return errors.New(answer.Failure)
	}
	*m = answer
	return nil
}

// stop waits, since freeing a context would disturb the next timing.
func (p *process) stop() error {
	p.kill()
	_ = p.cmd.Wait() // it was killed
	return nil
}
