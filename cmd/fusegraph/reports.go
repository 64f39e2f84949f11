package main

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/report"
)

// reportFile is one form of the report, which is wanted if it has a path.
type reportFile struct {
	path   *string
	format func(*report.Subject, io.Writer) error
}

type reportFiles []reportFile

func reportFlags(flags *flag.FlagSet) reportFiles {
	return reportFiles{
		{flags.String("html", "", "write the report to a `file`, as one web page"), (*report.Subject).WriteHTML},
		{flags.String("json", "", "write the report to a `file`, as JSON"), (*report.Subject).WriteJSON},
		{flags.String("dot", "", "write the graphs to a `file`, for Graphviz"), (*report.Subject).WriteDOT},
	}
}

func (f reportFile) wanted() bool { return *f.path != "" }

// reportStart matches the start of each form.
var reportStart = regexp.MustCompile(`(?s)^(\{\s*"version": \d+,\s*"device":|digraph fusegraph \{|<!doctype html>.*<title>fusegraph report</title>)`)

// check lets a report replace only another. Whoever takes -json for run's flag of that name gives it a graph or its inputs.
func (all reportFiles) check(to *files) error {
	for _, f := range all {
		info, err := os.Stat(*f.path)
		if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
			continue
		}
		if err := to.checkUnused(*f.path); err != nil {
			return err
		}
		file, err := os.Open(*f.path)
		if err != nil {
			return err
		}
		start, err := io.ReadAll(io.LimitReader(file, 1024))
		if err := cmp.Or(err, file.Close()); err != nil {
			return err
		}
		if !reportStart.Match(start) {
			return fmt.Errorf("the report would overwrite %s, which is not a report; name another file, or remove that one", *f.path)
		}
	}
	return nil
}

// nameNodes names the nodes that the text left unnamed, by their identifiers, since a report finds a fusion's region by names.
func (all reportFiles) nameNodes(g *graph.Graph, identifiers map[*graph.Node]string) {
	if !slices.ContainsFunc(all, reportFile.wanted) {
		return
	}
	for i, n := range g.Nodes {
		if len(n.Names) == 0 {
			n.Names = []string{cmp.Or(identifiers[n], fmt.Sprintf("%s #%d", n.Op, i))}
		}
	}
}

func (all reportFiles) write(to *files, subject *report.Subject) error {
	for _, f := range all {
		if !f.wanted() {
			continue
		}
		var text bytes.Buffer
		if err := f.format(subject, &text); err != nil {
			return err
		}
		if err := to.write(*f.path, text.Bytes()); err != nil {
			return err
		}
	}
	return nil
}
