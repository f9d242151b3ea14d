locale: it_IT
currency: EUR
tax_rates: [22, 4]
money_formats: ["€ {}", "{} €", "EUR {}"]
date_formats: [dd/MM/y, dd/MM/y, d MMMM y, dd-MM-y]
invoice_numbers: ["1##/{year}", "FT-{year}-####", "2##/A", "V1-00####"]
order_numbers: ["ODA-#####", "OC{year}/###", "45000#####"]
tax_ids: ["0######037#", "IT0######015#"]
accounts: ["IT## ?08# ###1 ###0 0000 0### ###", "IT##?05###0####0000001#####"]
phones: ["051 ### ####", "+39 049 #######"]
banks: ["Banca di Valfiorita, BIC BVFIITMM", "Credito del Montello Alto, BIC CMALIT2P"]
registrations: ["REA n. 4#####", "Cap. soc. € 5#.000,00 i.v."]
names: [Bellandi, Castelverde, Ferraresi & Conti, Montalbo, Zanetti, Roccalta, De Santis, Valdarco]
vendors: ["{} Forniture S.r.l.", "{} Sistemi S.p.A.", "{} Ufficio S.r.l."]
customers: ["Officine {} S.p.A.", "Studio {} S.a.s.", "{} Trasporti S.r.l.", "Pastificio {} S.n.c."]
streets: ["Via dell'Artigianato, 1#", "Corso Garibaldi 4#", "Viale Europa, 2#/B"]
towns: [40138 Bologna (BO), 35129 Padova (PD), 20139 Milano (MI), 70126 Bari (BA)]
units: {piece: pz, box: conf., hour: ore, length: m}
goods:
  paper: Carta A4 da 80 g
  toner: "Toner nero TK-5##"
  cable: Cavo di rete categoria 6
  monitor: "Monitor 27 pollici V###"
  chair: "Sedia operativa E## con schienale in rete, supporto lombare regolabile e ruote per pavimenti duri"
  lamp: "Lampada da tavolo LED L###"
  folders: Raccoglitori a leva
  fitting: Manodopera per installazione
  support: Manutenzione ordinaria delle postazioni di lavoro, compresi aggiornamenti e verifica dei salvataggi
  training: Formazione del personale
  book: Libro sulla sicurezza
labels:
  title: [FATTURA, Fattura, Fattura immediata]
  number: [Fattura n., Numero fattura, N. documento, Numero]
  date: [Data, Data fattura, Data documento, Data di emissione]
  due: [Scadenza, Data scadenza, Scadenza pagamento]
  order: [Vs. ordine, N. ordine, Ordine d'acquisto, Rif. ordine]
  customer_number: [Cod. cliente, Codice cliente]
  delivery: [Data consegna, Data DDT]
  vendor: [Cedente/prestatore, Fornitore, Mittente]
  customer: [Spett.le, Cliente, Cessionario/committente, Destinatario]
  ship_to: [Destinazione merce, Luogo di consegna]
  tax_id: [P. IVA, Partita IVA, C.F. e P.IVA]
  customer_tax_id: [P. IVA cliente, Partita IVA cliente]
  phone: [Tel., Telefono]
  account: [IBAN]
  position: [N., Riga]
  article: [Codice, Cod. art.]
  description: [Descrizione, Descrizione articolo]
  quantity: [Q.tà, Quantità]
  unit: [U.M., UM]
  unit_price: [Prezzo unitario, Prezzo, Prezzo unit.]
  tax_rate: [IVA, Aliq. IVA]
  amount: [Importo, Totale, Prezzo totale]
  subtotal: [Imponibile, Totale imponibile]
  tax: ["IVA {rate}%", "Imposta {rate}%", "IVA al {rate}%"]
  tax_total: [Totale IVA, Totale imposta]
  total: [Totale fattura, Totale documento, TOTALE]
  prepaid: [Acconto versato, Acconto]
  balance: [Netto a pagare, Saldo da pagare]
  carried: [Riporto]
  page: ["Pagina {page} di {pages}", "Pag. {page}/{pages}"]
  subject: ["Fattura n. {number} del {date}", "Oggetto: fattura {number} del {date}"]
  opening: ["Gentile cliente, riportiamo di seguito il dettaglio dei beni e dei servizi forniti."]
  order_sentence: ["Con riferimento al Vs. ordine n. {order}.", "La fornitura si riferisce all'ordine {order}."]
  due_sentence: ["Pagamento con bonifico entro il {due}.", "Bonifico bancario con scadenza {due}."]
  terms_sentence: ["Pagamento: bonifico a {days} gg data fattura.", "Rimessa diretta a {days} giorni."]
  closing: [Distinti saluti, Copia di cortesia della fattura elettronica.]
