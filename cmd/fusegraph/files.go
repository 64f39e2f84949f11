package main

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/fusegraph/fusegraph/graph"
)

// maxFileBytes keeps a wrong file, or an endless one, from filling memory.
const maxFileBytes = graph.MaxText

// files reads and writes for one command. It never writes a file that it has read or written, under any of its names.
type files struct {
	mu   sync.Mutex
	used []usedFile
}

type usedFile struct {
	fs.FileInfo
	role string
}

func (f *files) note(file *os.File, role string) {
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		f.used = append(f.used, usedFile{info, role})
	}
}

// read takes "-" for standard input.
func (f *files) read(path string, source io.Reader) (string, error) {
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer file.Close()
		source = file
	}
	if file, ok := source.(*os.File); ok {
		f.note(file, "the input "+path)
	}
	data, err := io.ReadAll(io.LimitReader(source, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return "", fmt.Errorf("%s is larger than the limit of %d MiB", path, maxFileBytes>>20)
	}
	return string(data), err
}

func (f *files) checkUnused(path string) error {
	if info, err := os.Stat(path); err == nil {
		for _, used := range f.used {
			if os.SameFile(info, used.FileInfo) {
				return fmt.Errorf("writing %s would overwrite %s", path, used.role)
			}
		}
	}
	return nil
}

func (f *files) write(path string, data []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.checkUnused(path); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o666)
	if err != nil {
		return err
	}
	f.note(file, "the output "+path)
	_, err = file.Write(data)
	return cmp.Or(err, file.Close())
}

// stream remembers its first failed write, so that those who print need not check.
type stream struct {
	to  io.Writer
	err error
}

func (s *stream) Write(p []byte) (int, error) {
	n, err := s.to.Write(p)
	if s.err == nil && err != nil {
		s.err = err
	}
	return n, err
}
