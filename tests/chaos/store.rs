//! A log on each disk, and what its clients were promised.
//!
//! Like a file system, a writer reads where the log ends once, when it starts, and trusts its
//! memory from then on. One that has shared the disk therefore writes over the other's records.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Record {
    number: usize,
    writer: usize,
}

pub struct Writer {
    id: usize,
    next: usize,
}

#[derive(Default)]
pub struct Log {
    on_disk: Vec<Record>,
    acknowledged: Vec<Record>,
    writers: usize,
}

/// A record was acknowledged under a number that did not follow the last.
pub struct OutOfSequence {
    pub number: usize,
    pub expected: usize,
}

impl Log {
    pub fn open(&mut self) -> Writer {
        self.writers += 1;
        Writer {
            id: self.writers,
            next: self.on_disk.len(),
        }
    }

    /// Writes, syncs and acknowledges one record.
    pub fn append(&mut self, writer: &mut Writer) -> Result<(), OutOfSequence> {
        let number = writer.next;
        writer.next += 1;
        let record = Record {
            number,
            writer: writer.id,
        };
        match self.on_disk.get_mut(number) {
            Some(taken) => *taken = record,
            None => self.on_disk.push(record),
        }
        let expected = self.acknowledged.last().map_or(0, |it| it.number + 1);
        self.acknowledged.push(record);
        if number == expected {
            Ok(())
        } else {
            Err(OutOfSequence { number, expected })
        }
    }

    pub fn acknowledged(&self) -> usize {
        self.acknowledged.len()
    }

    /// How many acknowledged records cannot be read back.
    pub fn lost(&self) -> usize {
        let is_lost = |it: &&Record| self.on_disk.get(it.number) != Some(it);
        self.acknowledged.iter().filter(is_lost).count()
    }
}
