locale: en_GB
currency: GBP
tax_rates: [20, 0]
money_formats: ["£{}", "£{}", "{} GBP"]
date_formats: [dd/MM/y, d MMMM y, dd MMM y, dd-MMM-y]
invoice_numbers: ["SI-#####", "INV-0###", "3#####", "{year}/1##"]
order_numbers: ["PO######", "ORD-####", "P/1####"]
tax_ids: ["GB 2## #### ##", "GB8########", "4## #### ##"]
accounts: ["GB## WEXB 40## #### #### ##"]
phones: ["0113 496 0###", "+44 20 7946 0###"]
banks: ["Wexcombe Bank plc, BIC WEXBGB2L"]
registrations: ["Registered in England and Wales, no. 0#######", "Company No. 1#######"]
names: [Thornbury Vale, Ashgrove, Pellam, Marlow & Finch, Oakhollow, Harcastle, Sedgewick, Tern Bay]
vendors: ["{} Office Supplies Ltd", "{} Systems Limited", "{} Workplace Solutions Ltd"]
customers: ["{} Veterinary Practice", "{} Engineering plc", "{} Solicitors LLP", "{} Hotels Ltd"]
streets: ["Unit 1#, Canal Wharf", "2# Station Road", "4# Cooper's Yard"]
towns: [Leeds LS11 5QP, Bristol BS2 0JA, Reading RG1 8EQ, Norwich NR3 1TN]
units: {piece: each, box: box, hour: hrs, length: m}
goods:
  paper: A4 copier paper, 80 gsm
  toner: "Toner cartridge TN-2##, cyan"
  cable: Cat 6 data cable
  monitor: "24 inch monitor P###"
  chair: "Operator chair OC##, with high back, height-adjustable arms and charcoal fabric, delivered assembled"
  lamp: "Desk lamp DL###"
  folders: Lever arch files
  fitting: Labour, fitting on site
  support: Inspection and testing of portable appliances on both floors, including labels and a written report
  training: Training session
  book: Health and safety handbook
labels:
  title: [INVOICE, VAT Invoice, Tax Invoice]
  number: [Invoice No, Invoice number, Invoice ref.]
  date: [Invoice date, Date, Date/Tax point]
  due: [Due date, Payment due by, Pay by]
  order: [Your order no., PO number, Order No, Purchase order]
  customer_number: [Account ref., Account code, Customer no.]
  delivery: [Delivery date, Date of supply, Despatch date]
  vendor: [From, Supplier]
  customer: [Invoice to, Invoice address, Customer]
  ship_to: [Deliver to, Delivery address]
  tax_id: [VAT Reg. No., VAT number, VAT registration number]
  customer_tax_id: [Customer VAT no., Your VAT number]
  phone: [Tel, Telephone]
  account: [IBAN]
  position: [Line, No.]
  article: [Code, Product code]
  description: [Description, Details, Goods or services]
  quantity: [Qty, Quantity]
  unit: [Unit, Per]
  unit_price: [Unit price, Price, Unit cost]
  tax_rate: [VAT %, VAT rate]
  amount: [Net amount, Net, Amount]
  subtotal: [Total net amount, Subtotal, Total excl. VAT, Goods total]
  tax: ["VAT @ {rate}%", "VAT at {rate}%", "VAT ({rate}%)"]
  tax_total: [Total VAT]
  total: [Invoice total, Total incl. VAT, Gross total, Total]
  prepaid: [Less deposit received, Paid on account]
  balance: [Balance due, Amount outstanding, Balance to pay]
  carried: [Carried forward, Subtotal c/f]
  page: ["Page {page} of {pages}"]
  subject: ["Invoice no. {number} dated {date}", "Our invoice {number} of {date}"]
  opening: ["Dear Sir or Madam, please find below our charges for the goods and services supplied."]
  order_sentence: ["We refer to your order {order}.", "The work was carried out under purchase order {order}."]
  due_sentence: ["Please pay by bank transfer no later than {due}.", "This invoice falls due on {due}."]
  terms_sentence: ["Payment terms: {days} days from date of invoice.", "Strictly {days} days net."]
  closing: [Yours faithfully, Thank you for your custom.]
